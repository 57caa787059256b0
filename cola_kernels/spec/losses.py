"""The losses' entries. Each back end has the equations, in a file of the same name."""

from typing import NamedTuple

# The largest magnitude of an input, a target or a weight. The square of a larger one would wreck fp32 averages.
LIMIT = 1e12
NO_CLASS = -100
# A label's step weights sum to at most this, or long sequences are over-fitted one by one.
MOST_LABEL_WEIGHT = 40
# The gaussian loss clips each log variance to +- this.
MOST_LOG_VARIANCE = 14.0


class Loss(NamedTuple):
    name: str
    ids: bool = False  # a target is one class id, or NO_CLASS; otherwise it is K values, each of which may be NaN
    scores: bool = False  # the outputs are evidence for labels, so `pool` averages them over the steps
    outputs_per_target: int = 1  # the outputs hold all targets' first numbers, then all their second ones
    low: float = -LIMIT  # the range of a target's values
    high: float = LIMIT


LOSSES = {
    loss.name: loss
    for loss in (
        Loss("cross_entropy", ids=True, scores=True),
        Loss("mse"),
        Loss("bce", scores=True, low=0, high=1),
        Loss("gaussian", outputs_per_target=2),
    )
}
