"""All that a forecaster remembers, as named views of one buffer. csrc/forecast/state.h lays out the same fields."""

import math
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

NET_LAGS = 6
FEATURES = 1 + NET_LAGS  # the net's inputs from a channel: its level, then its latest changes
CURVED_FACTORS = 4
OUTSIDE_LAGS, OWN_LAGS = 3, 2

# The experts, in order: no change, four regressions of the next change, and three models of the level.
REGRESSIONS = ("short", "curved", "long", "net")
PLAIN, SEASONAL, OUTSIDE = LEVEL_MODELS = range(3)
FIRST_MODEL = 1 + len(REGRESSIONS)
EXPERTS = FIRST_MODEL + len(LEVEL_MODELS)
CALM, EVENT, IDLE = REGIMES = range(3)

HISTORY = 2**15  # samples kept of each channel
MOST_ORDER = 400
MOST_CYCLES = 7
REHEARSALS, STRIDE = 3, 23  # a prime stride is in step with no usual season
REHEARSED = REHEARSALS * STRIDE
BAND_ENDS = (1, 2, 3, 4, 6, 9, 13, 19, 27, 39, 54, REHEARSED)  # the horizons of a band share their records
MISS_RATES = (0.5, 0.32, 0.2, 0.1, 0.05, 0.02, 0.01, 0.002)


def normal_width(miss_rate: float) -> float:
    """Half the width of a normal error's interval, in units of its mean size."""
    return -NormalDist().inv_cdf(miss_rate / 2) * math.sqrt(math.pi / 2)


def _padded(count: int, unit: int = 8) -> int:
    return -(-count // unit) * unit


def _record(*fields: str | tuple[str, Any]) -> np.dtype:
    """Doubles and arrays of them, filled up to whole cache lines."""
    packed = np.dtype([(each, "f8") if isinstance(each, str) else (each[0], "f8", each[1]) for each in fields])
    names = list(packed.names or ())
    return np.dtype({"names": names, "formats": [packed[n] for n in names], "itemsize": _padded(packed.itemsize, 64)})


CHANNEL = _record(
    "last",  # the last sample or, in a gap, its stand-in
    *("samples", "mean", "variance"),  # of the level
    *("moves", "power"),  # the number and mean square of the changes that were not 0; the root is the scale
    *("quiet_moves", "quiet_power"),  # the same of the present run of changes far below the scale
    *("missing", "repeats"),  # the length of the present run of each
    *("jumped", "jump_from", "jump_to", "follows_jumps"),
    *("excess", "sequel_sum", "sequel_weight"),  # the clipped part of the last change, and what follows such parts
    "lessons",  # steps with a target
    "nonnegative",  # whether forecasts stop at 0
    "last_sample",  # the last one that was really seen
    "typical_error",  # one step ahead, in units of the scale
    *("low", "high", ("recent", OUTSIDE_LAGS)),  # of an outside input: its bounds and last values, newest first
)
LEVEL_MODEL = _record(
    ("weights", MOST_ORDER),
    ("deviations", MOST_ORDER),  # from the baseline, newest first
    ("growth", REHEARSED),  # of the error with the horizon
    *("fitted", "order"),
    "mean",  # part of the baseline
    *("low", "high"),  # a deviation beyond these counts as a gap
    "rooted",  # whether it models the square root
    *("period", "centre", "drift"),  # of the seasonal baseline; the drift is that of one period
    "strays",  # the present run of samples beyond the bounds; after two, the model has lost the stream
    "guessed",  # the present run of deviations that are its own guesses
    ("recent", OWN_LAGS),  # the last values, newest first
)
BAND = _record(
    ("errors", (len(REGIMES), EXPERTS)),
    ("widths", len(MISS_RATES)),  # of half an interval, in typical errors
    *("lessons", "typical_error"),
)
TOTALS = np.dtype([("mean_error", "f8"), ("first_trace", "f8")])


class Sizes(NamedTuple):
    channels: int  # those that are forecast, then the outside inputs
    outputs: int
    lags: int  # of the long regression; 0 leaves only the net and the outside inputs
    hidden: int

    @property
    def outside(self) -> int:
        return self.channels - self.outputs

    def priors(self) -> dict[str, list[float]]:
        """The variance of each regression's weights before any data. All begin with 1, the level and the changes."""
        return {
            "short": [0.1, 0.5, 0.5, 0.5],
            "curved": [0.1, 0.4] + [0.1] * 13,  # three changes, then the ten products of those and the level
            "long": [0.02 if term == 1 or term > 14 else 0.1 for term in range(2 + self.lags)],
            "net": [0.1] * (1 + FEATURES) + [2.0] * self.hidden,
        }

    def view_type(self) -> np.dtype:
        """All that a forecast starts from."""
        return np.dtype(
            [
                ("hidden", "f4", (_padded(self.hidden, 16),)),
                ("channels", CHANNEL, (self.channels,)),
                ("changes", "f8", (self.channels, _padded(max(self.lags, NET_LAGS)))),  # newest first
                *((name, "f8", (self.outputs, _padded(len(prior)))) for name, prior in self.priors().items()),
                ("models", LEVEL_MODEL, (self.outputs, len(LEVEL_MODELS))),
                ("outside_weights", "f8", (self.outputs, _padded(1 + OWN_LAGS + OUTSIDE_LAGS * self.outside))),
                ("reaches", "f8", (self.outputs, len(BAND_ENDS), len(MISS_RATES))),  # the intervals' at that time
            ]
        )

    def parts(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """The type and shape of each part of the buffer, in order."""
        double, terms = np.dtype("f8"), {name: len(prior) for name, prior in self.priors().items()}
        return {
            # The rows are for the hidden state, the inputs and the bias.
            "net": (np.dtype("f4"), (self.hidden + self.channels * FEATURES + 1, _padded(self.hidden, 16))),
            # The live view, the rehearsals, and those that go without the outside inputs' future.
            "views": (self.view_type(), (1 + REHEARSALS * (2 if self.outside else 1),)),
            **{f"{name}_covariance": (double, (self.outputs, n, _padded(n))) for name, n in terms.items()},
            "totals": (TOTALS, (self.outputs, len(REGRESSIONS))),
            "bands": (BAND, (self.outputs, 2, len(BAND_ENDS))),  # with and without the outside inputs' future
            "history": (double, (self.channels, HISTORY)),  # sample t lies at t % HISTORY
        }

    def bytes(self) -> int:
        return sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.parts().values())


class State:
    """Starts as a forecaster that has seen nothing, with a net of zeros."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.seen = 0
        memory = np.zeros(sizes.bytes() + 64, np.uint8)
        self.buffer = memory[-memory.ctypes.data % 64 :][: len(memory) - 64]
        self.parts: dict[str, np.ndarray] = {}
        offset = 0
        for name, (dtype, shape) in sizes.parts().items():
            self.parts[name] = np.ndarray(shape, dtype, self.buffer, offset)
            offset += self.parts[name].nbytes
        self.live = self.parts["views"][0]

        for index, (name, prior) in enumerate(sizes.priors().items()):
            diagonal = np.arange(len(prior))
            self.parts[f"{name}_covariance"][:, diagonal, diagonal] = prior
            self.parts["totals"][:, index] = (1, sum(prior))
        self.parts["bands"]["widths"] = [normal_width(rate) for rate in MISS_RATES]
        self.parts["bands"]["typical_error"] = 1
        self.live["channels"]["typical_error"] = 1
        # Until a level model is fitted, its errors grow as a random walk's.
        self.live["models"]["weights"][..., 0] = 1
        self.live["models"]["growth"] = np.sqrt(np.arange(1, REHEARSED + 1))

    def history(self) -> np.ndarray:
        """[channels, steps]: the samples that are kept, oldest first."""
        if self.seen <= HISTORY:
            return self.parts["history"][:, : self.seen]
        return np.roll(self.parts["history"], -self.seen, axis=1)

    def fields(self) -> dict[str, np.ndarray]:
        """A plain view of each field, by a name such as "views.channels.last"."""
        fields, pending = {}, list(self.parts.items())
        for name, array in pending:
            if array.dtype.names:
                pending += [(f"{name}.{field}", array[field]) for field in array.dtype.names]
            else:
                fields[name] = array
        return fields

    def saved(self) -> dict[str, Any]:
        """A copy, as plain numbers and arrays."""
        fields = {name: array.copy() for name, array in self.fields().items()}
        return {"sizes": self.sizes._asdict(), "seen": self.seen, "fields": fields}

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        sizes = Sizes(**saved["sizes"])
        if min(sizes) < 0 or sizes.bytes() > 2 * sum(array.nbytes for array in saved["fields"].values()):
            raise ValueError(f"the forecaster's arrays do not fit its {sizes}")
        state = cls(sizes)
        state.seen = int(saved["seen"])
        for name, array in state.fields().items():
            array[...] = saved["fields"][name].reshape(array.shape)
        return state
