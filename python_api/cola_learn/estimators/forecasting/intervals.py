"""Turns the widths that the kernel calibrates into those of any level and horizon."""

import numpy as np

from cola_kernels.spec import forecast as spec

_NORMAL_WIDTHS = np.array([spec.normal_width(rate) for rate in spec.MISS_RATES])


def half_widths(state: spec.State, steps: int, level: float, blind: bool, growth: np.ndarray | None) -> np.ndarray:
    """[steps, outputs]. `blind` says that the outside inputs' future is unknown; `growth` is as for `predict`."""
    outputs = np.arange(state.sizes.outputs)
    channels, bands = state.live["channels"][outputs], state.parts["bands"]
    records = bands[:, int(blind)]

    # Between the calibrated levels, and beyond them, a width is the normal one times an interpolated factor.
    normal = spec.normal_width(1 - level)
    shares = np.array([np.interp(normal, _NORMAL_WIDTHS, unit) for unit in np.eye(len(_NORMAL_WIDTHS))])
    shares *= normal / (shares @ _NORMAL_WIDTHS)
    widths = np.sort(records["widths"]) @ shares * records["typical_error"]
    widths[:, 0] = np.sort(bands[:, 0, 0]["widths"]) @ shares

    rehearsed = np.minimum(np.arange(1, steps + 1), spec.REHEARSED)
    widths = widths[:, np.searchsorted(spec.BAND_ENDS, rehearsed)]
    widths *= state.live["models"]["growth"][:, spec.PLAIN, rehearsed - 1]
    if growth is not None:
        # Further on, a width grows as the error of the level model that does best at the last rehearsed steps.
        errors = records[:, -1]["errors"][:, spec.CALM]
        model_errors = np.where(state.live["models"]["fitted"], errors[:, spec.FIRST_MODEL :], np.inf)
        best = growth[outputs, model_errors.argmin(axis=1)]
        # Where that hardly beats no change, the stream is a random walk, in which a fit always sees some pull back.
        best[model_errors.min(axis=1) > 0.9 * errors[:, 0]] = np.sqrt(np.arange(1, steps + 1))
        widths[:, spec.REHEARSED :] *= best[:, spec.REHEARSED :] / best[:, spec.REHEARSED - 1, None]
    return widths.T * np.sqrt(channels["power"]) * channels["typical_error"]
