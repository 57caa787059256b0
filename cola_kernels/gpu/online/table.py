"""The paths that can take a call, chosen by the registers that it needs, and their tile sizes."""

from collections.abc import Callable
from typing import NamedTuple

from cola_kernels.gpu.common.runtime import chunk, count, padded
from cola_kernels.gpu.common.tiles import EXACT
from cola_kernels.spec.design import Design

# A thread has 255 registers, and spills the rest. Within these limits a program's spills and shared memory together fit
# the L1 cache, which is larger on sm_90.
MOST_REGISTERS, MOST_REGISTERS_ON_HOPPER, MOST_REGISTERS_OF_FEW_WARPS = 380, 445, 480
MOST_FEATURES = 128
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
    """The registers that a thread of a resident program needs, spilled ones included, with every optional argument.

    The coefficients are fitted to the compiler's output, to within about 35 registers, for D and K up to MOST_FEATURES.
    """
    cell, threads, exact = problem.design.layers[0].cell, 32 * P.warps, problem.precision[0] == EXACT
    columns = P.columns if cell.has_recurrence else 0
    weights = P.units * (cell.gates * (columns + P.input_width) + P.outs) / threads
    tiles = 1 + len(cell.state)
    if problem.learn:  # the last signal, the readout's trace and the gradient by the sums
        tiles += 3 + problem.trace + cell.gates * (2 if cell.separate_sums else 1)
    activity, inputs, outputs, h = (
        P.rows * size / threads for size in (P.units * tiles, P.input_width, P.outs, columns)
    )
    if P.parts == 1:
        return 83 + 1.05 * weights + 2.8 * activity + 8 * inputs + 10 * outputs + exact * 2 * P.columns
    return 188 + 1.3 * weights + 1.4 * activity + 4.5 * inputs + outputs + (2.5 if exact else 0.4) * h


def _fits(problem: Problem, P: Resident) -> bool:
    most = (
        MOST_REGISTERS_OF_FEW_WARPS if P.warps < 8 else MOST_REGISTERS_ON_HOPPER if problem.hopper else MOST_REGISTERS
    )
    return P.warps <= 8 and max(P.input_width, P.outs) <= MOST_FEATURES and footprint(problem, P) <= most


def eligible(problem: Problem) -> list[str]:
    """The paths that can take a problem, with the likely fastest first."""
    layers, P = problem.design.layers, split(problem)
    if len(layers) > 1 or layers[0].cell.outputs > 1 or problem.itemsize > 4:
        return ["tiled"]
    paths = ["single"] if _fits(problem, single(problem)) else []
    possible = 1 < P.parts <= problem.processors and not (P.atomic and problem.deterministic)
    if possible and not problem.input_grad and _fits(problem, P):
        paths.append("split")
    return [*paths, "tiled"]
