"""The fixed table of the paths that can take a call, and of their tile sizes."""

from collections.abc import Callable
from operator import le
from typing import NamedTuple

from cola_kernels.gpu.common.runtime import chunk, count, padded
from cola_kernels.gpu.common.tiles import EXACT, PRECISIONS
from cola_kernels.job import Design

Sizes = tuple[int, int, int, int]  # B, H, D, K

# The largest sizes of the resident paths, by the products' precision and by what the loop holds: "heavy" has a spiking
# cell, a readout trace or the inputs' gradient. An entry is here because, with every optional argument, its shared
# memory and spilled registers together fit the L1 cache of sm_80 and of sm_90.
Entries = dict[tuple[str, str], list[Sizes]]
SINGLE: Entries = {
    ("bf16", "plain"): [(16, 128, 64, 64)],
    ("bf16", "heavy"): [(16, 128, 64, 16)],
    ("bf16", "inference"): [(16, 128, 128, 128)],
    ("fp16", "plain"): [(16, 128, 32, 16), (16, 64, 64, 64), (32, 64, 32, 16)],
    ("fp16", "heavy"): [(16, 64, 64, 32)],
    ("fp16", "inference"): [(16, 128, 64, 64)],
    ("tf32", "plain"): [(16, 128, 32, 16), (16, 64, 64, 64), (32, 64, 32, 16)],
    ("tf32", "heavy"): [(16, 64, 64, 32)],
    ("tf32", "inference"): [(16, 128, 64, 64)],
    ("fp32", "plain"): [(16, 64, 32, 16)],
    ("fp32", "heavy"): [(16, 32, 32, 16)],
    ("fp32", "inference"): [(16, 32, 32, 16)],
}
SPLIT: Entries = {
    ("bf16", "plain"): [(16, 1024, 128, 128), (128, 128, 32, 16)],
    ("bf16", "heavy"): [(64, 256, 128, 32)],
    ("fp16", "plain"): [(16, 1024, 128, 128), (64, 512, 64, 64), (64, 128, 128, 128), (128, 128, 32, 16)],
    ("fp16", "heavy"): [(32, 512, 128, 32), (64, 256, 64, 32)],
    ("tf32", "plain"): [(16, 1024, 32, 16)],
    ("tf32", "heavy"): [(32, 512, 128, 32), (64, 256, 64, 32)],
    ("fp32", "plain"): [(16, 512, 64, 16)],
    ("fp32", "heavy"): [(16, 256, 64, 16)],
}
# These need the larger L1 cache of sm_90.
SINGLE_ON_HOPPER: Entries = {("bf16", "plain"): [(32, 128, 32, 16)], ("bf16", "heavy"): [(32, 64, 32, 16)]}
SPLIT_ON_HOPPER: Entries = {
    ("bf16", "plain"): [(16, 2048, 32, 16), (64, 1024, 64, 64)],
    ("bf16", "heavy"): [(32, 1024, 128, 32)],
    ("fp16", "plain"): [(64, 1024, 64, 16)],
    ("tf32", "plain"): [
        (16, 2048, 32, 16),
        (64, 1024, 64, 16),
        (16, 1024, 128, 128),
        (64, 512, 64, 64),
        (64, 128, 128, 128),
        (128, 128, 32, 16),
    ],
}

SPLIT_UNITS = 16
# Above this many bytes of partial outputs for each program to read, they are summed by atomics.
MOST_PARTIAL_BYTES = 32 * 1024


class Problem(NamedTuple):
    """What the choice depends on."""

    design: Design
    rows: int
    itemsize: int
    precision: tuple[int, int]
    learn: bool
    input_grad: bool
    trace: bool
    deterministic: bool
    processors: int
    hopper: bool


class Resident(NamedTuple):
    """The tiles of `resident`."""

    parts: int  # programs per model
    units: int  # per program
    rows: int  # per program
    columns: int  # H, padded
    chunks: int  # of those columns
    width: int  # D, padded
    outs: int  # K, padded
    warps: int
    atomic: bool


class Tiled(NamedTuple):
    """The tiles of `tiled_forward` and `tiled_learn`."""

    units: int
    unit_tiles: int
    rows: int
    chunk: int  # of a sum over H
    input_chunk: int  # over D
    out_chunk: int  # over K
    outs: int
    out_tiles: int
    readout_rows: int
    readout_chunk: int
    score_chunk: int
    scorers: int  # programs per model that score the outputs
    side: int  # of a square of weights; the next three count them along H, D and K
    weight_tiles: int
    input_tiles: int
    readout_tiles: int
    update_rows: int


def single(problem: Problem) -> Resident:
    """One program per model, or in inference for each 16 rows."""
    H, K = padded(problem.design.hidden_size), padded(problem.design.output_size)
    B = padded(problem.rows) if problem.learn else 16
    return Resident(1, H, B, H, 1, padded(problem.design.input_size), K, H // 16, False)


def split(problem: Problem) -> Resident:
    H, K, B = problem.design.hidden_size, padded(problem.design.output_size), padded(problem.rows)
    parts, columns = count(H, SPLIT_UNITS), max(128, padded(H))
    atomic = parts * B * K * problem.itemsize > MOST_PARTIAL_BYTES
    chunks = min(max(1, columns * B // 8192), columns // 128)
    return Resident(parts, SPLIT_UNITS, B, columns, chunks, max(32, padded(problem.design.input_size)), K, 8, atomic)


def tiled(problem: Problem) -> Tiled:
    _, D, H, K, *_ = problem.design
    exact = problem.precision[0] == EXACT
    rows, side = padded(problem.rows, 32 if exact else 64), padded(H, 32 if exact else 64)
    R, outs = count(problem.rows, rows) * rows, padded(K, 64)
    return Tiled(
        units=16,
        unit_tiles=count(H, 16),
        rows=rows,
        chunk=chunk(H, rows, problem.precision[0]),
        input_chunk=chunk(D, rows, problem.precision[0]),
        out_chunk=chunk(K, rows, problem.precision[0]),
        outs=outs,
        out_tiles=count(K, outs),
        readout_rows=16,
        readout_chunk=chunk(H, outs, problem.precision[0]),
        score_chunk=padded(K, 1024),
        scorers=R // 16 if outs >= K else R,
        side=side,
        weight_tiles=count(H, side),
        input_tiles=count(D, side),
        readout_tiles=count(K, side),
        update_rows=min(rows, 32),
    )


TILES: dict[str, Callable[[Problem], Resident | Tiled]] = {"single": single, "split": split, "tiled": tiled}


def eligible(problem: Problem) -> list[str]:
    """The paths that can take a problem, with the likely fastest first."""
    design = problem.design
    if design.num_layers > 1 or problem.itemsize > 4:
        return ["tiled"]
    sizes = problem.rows, design.hidden_size, design.input_size, design.output_size
    kind = PRECISIONS[problem.precision[0]]
    loads = ["heavy"] if problem.trace or problem.input_grad else ["plain", "heavy"]

    def fits(anywhere: Entries, on_hopper: Entries, loads: list[str], skip: int = 0) -> bool:
        tables = [anywhere, on_hopper] if problem.hopper else [anywhere]
        largest = [entry for entries in tables for load in loads for entry in entries.get((kind, load), ())]
        return any(all(map(le, sizes[skip:], entry[skip:])) for entry in largest)

    paths = []
    if fits(SINGLE, SINGLE_ON_HOPPER, loads) if problem.learn else fits(SINGLE, {}, ["inference"], skip=1):
        paths.append("single")
    if not problem.input_grad and fits(SPLIT, SPLIT_ON_HOPPER, loads):
        P = split(problem)
        if 1 < P.parts <= problem.processors and not (P.atomic and problem.deterministic):
            paths.append("split")
    return [*paths, "tiled"]
