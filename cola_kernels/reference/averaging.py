"""The average of the weights over time, from which a net answers with learning off.

Weights that learn at every step tilt towards the last few targets. So a net's Parameters are a running average of the
weights that learn, and the buffer `<name>_lead` says how far those are ahead of it. Whatever is written into a
Parameter therefore moves both. The average is made of snapshots, since a pass over the weights costs as much as a step.
"""

import numpy as np

from cola_kernels.reference.network import Network

SPAN_SHARE = 1 / 8  # the average spans this share of all updates so far,
MOST_SPAN = 10_000  # and at most this many, so that it follows a stream that drifts
MOST_AGE = 80_000  # the count of updates stops here, where it no longer changes anything
# The updates between two snapshots start at 1, grow by 1 in every WAIT_GROWTH, and stop at a prime, which few
# streams share a period with.
WAIT_GROWTH = 64
MOST_WAIT = 61


def _averaged(net: Network) -> list[str]:
    """A frozen layer works with its average, and keeps its lead for later."""
    return [name for name, ratio in net.lr_ratios().items() if ratio and net.design.averaged]


def start_learning(net: Network) -> None:
    for name in _averaged(net):
        net.weights[name] = net.arrays[name] + net.arrays[f"{name}_lead"]


def snapshot_share(age: np.ndarray, waited: np.ndarray) -> float:
    """Counts one update in the two norms. Returns how far the average now moves to the weights: mostly 0."""
    age[...] = min(age + 1, MOST_AGE)
    waited += 1
    if waited < min(1 + age // WAIT_GROWTH, MOST_WAIT):
        return 0.0
    share = min(1.0, float(waited / np.clip(SPAN_SHARE * age, 1, MOST_SPAN)))
    waited[...] = 0
    return share


def count_update(net: Network) -> float:
    """Follows each update whose lr is not 0. Returns the snapshot's share, or 0 if it took none."""
    share = snapshot_share(net.norm("age"), net.norm("waited")) if net.design.averaged else 0.0
    for name in _averaged(net):
        net.arrays[name] += share * (net.weights[name] - net.arrays[name])
    return share


def stop_learning(net: Network) -> None:
    for name in _averaged(net):
        net.arrays[f"{name}_lead"][:] = net.weights[name] - net.arrays[name]
        net.weights[name] = net.arrays[name]
