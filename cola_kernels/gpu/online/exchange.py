"""How the programs of one model pass h, the outputs and two sums to each other, with one barrier a step.

Step t's values go to slot t % 3. Two slots would not do: after the barrier a slow program still reads h of step
t - 1 for its update, while a fast one already writes step t + 1's. Loads skip the L1 cache, which is not coherent.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.online.layout import TIMED_OUT, report

SLOTS = tl.constexpr(3)
COUNTER_STRIDE = tl.constexpr(32)  # a cache line for each model's counter
GIVEN_UP = tl.constexpr(1 << 30)  # above any number of arrivals in one window


class Exchange(NamedTuple):
    """Zeroed before each window, except that the last slot of `h` gets the h that it starts from."""

    h: tl.tensor  # [M, SLOTS, R, columns], with the next step's resets applied
    outputs: tl.tensor  # [M, SLOTS, parts, R, outs]: each program's share. With atomics, one part holds their sum
    powers: tl.tensor  # [M, SLOTS, parts, 2]: each program's share of |h_prev|^2 and |r|^2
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
def output_offsets(P: tl.constexpr) -> tl.tensor:
    return tl.arange(0, P.outs)[:, None] + tl.arange(0, P.rows)[None, :] * P.outs


@triton.jit
def send_outputs(
    exchange: Exchange, m: tl.tensor, t: tl.tensor, part: tl.tensor, o: tl.tensor, P: tl.constexpr
) -> None:
    TILE: tl.constexpr = P.rows * P.outs
    at = exchange.outputs + output_offsets(P)
    if P.atomic:
        tl.atomic_add(at + slot_of(m, t) * TILE, o, sem="relaxed")
        if part == 0:  # The next slot was last read two barriers ago, and is added to after the coming one.
            tl.store(at + slot_of(m, t + 1) * TILE, 0.0)
    else:
        tl.store(at + (slot_of(m, t) * P.parts + part) * TILE, o)


@triton.jit
def receive_outputs(exchange: Exchange, m: tl.tensor, t: tl.tensor, P: tl.constexpr) -> tl.tensor:
    TILE: tl.constexpr = P.rows * P.outs
    at = exchange.outputs + output_offsets(P)
    if P.atomic:
        o = tl.load(at + slot_of(m, t) * TILE, cache_modifier=".cg")
    else:
        at += slot_of(m, t) * P.parts * TILE
        o = tl.load(at, cache_modifier=".cg")
        for part in tl.static_range(1, tl.constexpr(P.parts)):
            o += tl.load(at + part * TILE, cache_modifier=".cg")
    return o


@triton.jit
def send_powers(
    exchange: Exchange, m: tl.tensor, t: tl.tensor, part: tl.tensor, powers: tl.tuple, P: tl.constexpr
) -> None:
    at = exchange.powers + (slot_of(m, t) * P.parts + part) * 2
    tl.store(at, powers[0])
    tl.store(at + 1, powers[1])


@triton.jit
def receive_powers(exchange: Exchange, m: tl.tensor, t: tl.tensor, P: tl.constexpr) -> tl.tuple:
    parts = tl.arange(0, P.columns // P.units)[:, None]
    at = exchange.powers + (slot_of(m, t) * P.parts + parts) * 2 + tl.arange(0, 2)[None, :]
    return tl.split(tl.sum(tl.load(at, parts < P.parts, 0.0, cache_modifier=".cg"), 0))
