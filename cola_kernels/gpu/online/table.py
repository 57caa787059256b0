"""The paths that can take a call, and their tile sizes."""

from collections.abc import Callable
from typing import NamedTuple

from cola_kernels.gpu.common.runtime import chunk, count, padded
from cola_kernels.gpu.common.tiles import EXACT, PRECISIONS
from cola_kernels.spec.design import Design

MOST_REGISTERS = {"bf16": 210, "fp16": 210, "tf32": 210, "fp32": 140}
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
    chunks: int  # of those columns; 0 without recurrence
    input_width: int  # D, padded
    outs: int  # K, padded
    warps: int
    atomic: bool = False


class Tiled(NamedTuple):
    """The tiles of `tiled_forward` and `tiled_learn`."""

    rows: int
    input_width: int  # D, or 0 for tokens
    chunk: int  # of a product's inner axis
    outs: int
    readout_chunk: int
    score_chunk: int
    side: int  # of a square of weights
    update_rows: int
    units: int = 16
    readout_rows: int = 16


def single(problem: Problem) -> Resident:
    """One program per model, or in inference for each 16 rows."""
    design, H = problem.design, padded(problem.design.width)
    B, D, K = padded(problem.rows) if problem.learn else 16, padded(design.input_size), padded(design.outputs)
    chunks = int(design.layers[0].cell.has_recurrence)
    return Resident(parts=1, units=H, rows=B, columns=H, chunks=chunks, input_width=D, outs=K, warps=H // 16)


def split(problem: Problem) -> Resident:
    design, B, K = problem.design, padded(problem.rows), padded(problem.design.outputs)
    parts, columns = count(design.width, SPLIT_UNITS), max(128, padded(design.width))
    return Resident(
        parts=parts,
        units=SPLIT_UNITS,
        rows=B,
        columns=columns,
        chunks=min(max(1, columns * B // 8192), columns // 128) if design.layers[0].cell.has_recurrence else 0,
        input_width=max(32, padded(design.input_size)),
        outs=K,
        warps=8,
        atomic=parts * B * K * problem.itemsize > MOST_PARTIAL_BYTES,
    )


def tiled(problem: Problem) -> Tiled:
    design, precision = problem.design, problem.precision[0]
    most, D = 32 if precision == EXACT else 64, 0 if design.tokens else design.input_size
    rows, outs = padded(problem.rows, most), padded(design.outputs, 64)
    return Tiled(
        rows=rows,
        input_width=D,
        chunk=chunk(max(design.width, D, design.outputs), rows, precision),
        outs=outs,
        readout_chunk=chunk(design.width, outs, precision),
        score_chunk=padded(design.outputs, 1024),
        side=padded(design.width, most),
        update_rows=min(rows, 32),
    )


TILES: dict[str, Callable[[Problem], Resident | Tiled]] = {"single": single, "split": split, "tiled": tiled}


def footprint(problem: Problem, P: Resident) -> float:
    """An estimate of the registers that each thread of a resident program needs."""
    cell = problem.design.layers[0].cell
    weights = P.units * (cell.gates * (P.columns * cell.has_recurrence + P.input_width) + P.outs)
    tiles = 4 + cell.gates + len(cell.state) + 1 + problem.trace
    return (weights + P.rows * (P.units * tiles + 4 * (P.input_width + P.outs))) / (32 * P.warps)


def eligible(problem: Problem) -> list[str]:
    """The paths that can take a problem, with the likely fastest first."""
    layers, paths = problem.design.layers, []
    if len(layers) == 1 and layers[0].cell.outputs == 1 and problem.itemsize == 4:
        most = MOST_REGISTERS[PRECISIONS[problem.precision[0]]]
        if layers[0].units <= 128 and footprint(problem, single(problem)) <= most:
            paths.append("single")
        P = split(problem)
        possible = 1 < P.parts <= problem.processors and not (P.atomic and problem.deterministic)
        if possible and not problem.input_grad and footprint(problem, P) <= most:
            paths.append("split")
    return [*paths, "tiled"]
