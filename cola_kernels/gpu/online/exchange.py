"""How the programs of one model pass activities and sums to each other, with one barrier a step.

Step t's values go to slot t % 3. Outputs that are summed by atomics need the third: one slot is cleared while a second
is added to and a slow program still reads the last. Loads skip the L1 cache, which is not coherent.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.online.layout import report
from cola_kernels.spec import online

SLOTS, TIMED_OUT = tl.constexpr(3), tl.constexpr(online.TIMED_OUT)
COUNTER_STRIDE = tl.constexpr(32)  # a cache line for each model's counter
GIVEN_UP = tl.constexpr(1 << 30)  # above any number of arrivals in one window


class Exchange(NamedTuple):
    """Zeroed before each window, except that the last slot of `h` gets the h that it starts from."""

    h: tl.tensor  # [M, SLOTS, R, columns]
    z: tl.tensor  # likewise: the centred h_prev
    outputs: tl.tensor  # [M, SLOTS, parts, R, outs]: each program's share. With atomics, one part holds their sum
    powers: tl.tensor  # [M, SLOTS, parts, 2]: each program's share of |z|^2 and |r|^2
    offsets: tl.tensor  # [M, SLOTS, parts, R]: and of z . centre
    arrivals: tl.tensor  # int32 [M, COUNTER_STRIDE]


@triton.jit
def grid_barrier(counter: tl.tensor, target: tl.tensor, fault: tl.tensor, patience: tl.tensor) -> None:
    """Waits until the counter, which only grows, reaches `target`, but for at most `patience` polls.

    Whoever gives up reports a fault and opens this barrier and all later ones for everyone.
    """
    tl.debug_barrier()  # Triton 3.6 does not wait for the other warps' stores before a releasing atomic
    tl.atomic_add(counter, 1, sem="release", scope="gpu")
    polls = 0
    # Adding 0 compiles to an acquiring load. A plain load would be hoisted out of the loop.
    while (tl.atomic_add(counter, 0, sem="acquire", scope="gpu") < target) & (polls < patience):
        polls += 1
    if polls >= patience:
        report(fault, TIMED_OUT)
        tl.atomic_or(counter, GIVEN_UP, sem="relaxed", scope="gpu")
    tl.debug_barrier()


@triton.jit
def slot_of(m: tl.tensor, t: tl.tensor) -> tl.tensor:
    """For t >= -1."""
    return m * SLOTS + (t + SLOTS) % SLOTS


@triton.jit
def output_places(exchange: Exchange, index: tl.tensor, P: tl.constexpr) -> tl.tensor:
    offsets = tl.arange(0, P.outs)[:, None] + tl.arange(0, P.rows)[None, :] * P.outs
    return exchange.outputs + offsets + index * (P.rows * P.outs)


@triton.jit
def send_outputs(
    exchange: Exchange, m: tl.tensor, t: tl.tensor, part: tl.tensor, o: tl.tensor, P: tl.constexpr
) -> None:
    if P.atomic:
        tl.atomic_add(output_places(exchange, slot_of(m, t), P), o, sem="relaxed")
        if part == 0:  # The next slot was last read two barriers ago, and is added to after the coming one.
            tl.store(output_places(exchange, slot_of(m, t + 1), P), 0.0)
    else:
        tl.store(output_places(exchange, slot_of(m, t) * P.parts + part, P), o)


@triton.jit
def receive_outputs(exchange: Exchange, slot: tl.tensor, P: tl.constexpr) -> tl.tensor:
    SHARES: tl.constexpr = 1 if P.atomic else P.parts
    at = output_places(exchange, slot * SHARES, P)
    o = tl.load(at, cache_modifier=".cg")
    for part in tl.static_range(1, SHARES):
        o += tl.load(at + part * (P.rows * P.outs), cache_modifier=".cg")
    return o


@triton.jit
def send_share(at: tl.tensor, slot: tl.tensor, part: tl.tensor, share: tl.tensor, P: tl.constexpr) -> None:
    tl.store(at + (slot * P.parts + part) * share.shape[0] + tl.arange(0, share.shape[0]), share)


@triton.jit
def sum_shares(at: tl.tensor, slot: tl.tensor, SIZE: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    parts = tl.arange(0, P.columns // P.units)[:, None]
    at += (slot * P.parts + parts) * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.sum(tl.load(at, parts < P.parts, 0.0, cache_modifier=".cg"), 0)
