"""Strengths, radii and the checks on them."""

import operator
from collections.abc import Sequence

from cola_kernels.cpu.slp import Rule
from cola_kernels.spec.checks import one_of

Strengths = tuple[float, float, float, float]

FORMS = ("share", "copy", "gain")
SIGMAS = ("max", "sum")
LARGEST_SETTING = 1e6
NO_SLP = Rule("copy", (0.0, 0.0, 0.0, 0.0))
_PRESETS = {"pre": (1, 1, 0, 0), "post": (0, 0, 0, 1), "both": (1, 1, 0, 1), "all": (1, 1, 1, 1)}


def check_range(name: str, value: float, low: float = 0, high: float = LARGEST_SETTING) -> float:
    if not low <= value <= high:
        raise ValueError(f"{name} is {value}, expected a number from {low:g} to {high:g}")
    return float(value)


def check_strengths(strengths: Sequence[float]) -> Strengths:
    try:
        a, b, c, d = map(float, strengths)
    except (TypeError, ValueError):
        raise ValueError(
            f"strengths is {strengths!r}, expected four numbers (pre-LTP, pre-LTD, post-LTP, post-LTD); "
            "ck.slp.preset('both', 0.1) makes them"
        ) from None
    if not (min(a, b, c, d) >= 0 and a + b + c + d <= LARGEST_SETTING):
        raise ValueError(f"strengths is {(a, b, c, d)}, expected none negative and a sum up to {LARGEST_SETTING:g}")
    return a, b, c, d


def check_radii(radii: Sequence[int]) -> tuple[int, int]:
    try:
        pre, post = map(operator.index, radii)
        if pre >= 0 and post >= 0:
            return min(pre, 2**62), min(post, 2**62)
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"radii is {radii!r}, expected two whole numbers from 0 up (pre, post); ck.slp.radii(shape, 0.2) makes them"
    )


def preset(sides: str = "both", strength: float = 0.1) -> Strengths:
    """The strengths of SLP-"pre" (LTP and LTD along the axon), SLP-"post" (LTD along the dendrite), "both" or "all"."""
    one_of("sides", sides, tuple(_PRESETS))
    return check_strengths([strength * used for used in _PRESETS[sides]])


def radii(shape: Sequence[int], fraction: float = 0.2) -> tuple[int, int]:
    """(r_pre, r_post) that reach about this fraction of a row and of a column of a [pre, post] matrix."""
    check_range("fraction", fraction)
    post, pre = (max(1, int(fraction * length / 2 + 0.5)) if fraction else 0 for length in shape)
    return pre, post
