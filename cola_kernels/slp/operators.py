"""`gain` and `spread`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from cola_kernels.cpu import slp as kernels
from cola_kernels.cpu.slp import Fault, Rule
from cola_kernels.slp import matrices
from cola_kernels.slp.matrices import Csr
from cola_kernels.slp.rule import NO_SLP, SIGMAS, check_radii, check_range, check_strengths
from cola_kernels.spec.checks import check_memory, one_of
from cola_kernels.spec.losses import LIMIT


def gain(
    dW: Any, strengths: Sequence[float], sigma: str = "max", *, next_update: Any = None, next_strength: float = 0.1
) -> Any:
    """Scales each change by how much its row and its column changed in the same direction (Eq. 11).

    Args:
        dW: the step that a learning rule wants to add to weights [pre, post]. An array or a tensor, dense or CSR.
        strengths: (pre-LTP, pre-LTD, post-LTP, post-LTD).
        sigma: whether the sums of the rows, and of the columns, are divided by their "max" or by their "sum".
        next_update: the next layer's dW, for the last term of Eq. 12, which has the strength `next_strength`.

    Returns:
        The step to take instead, as a new matrix of dW's kind.
    """
    if next_update is None and (result := kernels.small_gain(dW, strengths, sigma)) is not None:
        return result
    one_of("sigma", sigma, SIGMAS)
    rule = Rule("gain", check_strengths(strengths), (0, 0), sigma)
    update, column_gain = matrices.read("dW", dW), None
    if next_update is not None:
        column_gain = next_layer_gain(_checked("next_update", next_update), next_strength, sigma)
        if len(column_gain) != update.shape[1]:
            raise ValueError(f"next_update has {len(column_gain)} rows, expected {update.shape[1]}, dW's columns")
    return matrices.like(dW, propagate(rule, update, column_gain=column_gain))


def spread(dW: Any, strengths: Sequence[float], radii: Sequence[int], mask: Any = None, mode: str = "share") -> Any:
    """Passes each change on to the synapses near it in its row (the axon) and in its column (the dendrite).

    Args:
        dW: the step that a learning rule wants to add to weights [pre, post]. An array or a tensor, dense or CSR.
        strengths: (pre-LTP, pre-LTD, post-LTP, post-LTD).
        radii: how many neurons away a change reaches, (along its row, along its column). 0 turns a side off.
        mask: not zero where a synapse exists; dW counts as zero elsewhere. Without it, every entry of a dense dW is
            a synapse, and so is every stored entry of a CSR one, zeros included.
        mode: the siblings "share" strength * change among them, or each gets a "copy" of it.

    Returns:
        The step to take instead, as a new matrix of dW's kind. A CSR result stores the synapses.
    """
    if mask is None and (result := kernels.small_spread(dW, strengths, radii, mode)) is not None:
        return result
    one_of("mode", mode, ("share", "copy"))
    rule = Rule(mode, check_strengths(strengths), check_radii(radii))
    update = matrices.read("dW", dW)
    if mask is not None:
        mask = _checked("mask", mask)
        if mask.shape != update.shape:
            raise ValueError(f"mask has shape {list(mask.shape)}, expected {list(update.shape)}, that of dW")
        if isinstance(update, Csr):
            update, mask = _on_synapses(_checked("dW", dW), _synapses(mask)), None
        elif isinstance(mask, Csr):
            places, mask = _synapses(mask), np.zeros(update.shape, bool)
            mask.reshape(-1)[places] = True
        else:
            mask = mask.astype(bool, copy=False)
    return matrices.like(dW, propagate(rule, update, mask))


def propagate(
    rule: Rule, update: Any, mask: np.ndarray | None = None, column_gain: np.ndarray | None = None, name: str = "dW"
) -> Any:
    """A checked rule on a `Csr`, or on an array with an optional bool mask."""
    if isinstance(update, Csr):
        if rule.form == "gain" or (rule.radii[1] and any(rule.strengths[2:])):
            check_memory(f"the sums of {name}'s columns", 20 * update.shape[1], "leave out the empty columns")
        fault, values = kernels.sparse(rule, *update, column_gain)
        if fault == Fault.ORDER:
            return propagate(rule, update.canonical(), mask, column_gain, name)
        if fault:
            _refuse(name, update, fault)
        return Csr(update.shape, update.starts, update.indices, values)
    update = matrices.as_real(name, update)
    if update.flags.f_contiguous and column_gain is None:
        fault, result = kernels.dense(rule.transposed(), update.T, None if mask is None else mask.T, None)
        result = result.T
    else:
        fault, result = kernels.dense(rule, np.ascontiguousarray(update), mask, column_gain)
    if fault:
        _refuse(name, update, fault)
    return result


def next_layer_gain(update: Any, strength: float, sigma: str) -> np.ndarray:
    """strength * sigma(the row sums of |update|), in float64."""
    if isinstance(update, Csr):
        sums = np.bincount(update.rows(), np.abs(update.values), update.shape[0])
    else:
        sums = np.abs(update).sum(1, np.float64)
    norm = sums.max(initial=0) if sigma == "max" else sums.sum()
    return check_range("next_strength", strength) * (sums / (norm or 1))


def _checked(name: str, matrix: Any) -> Any:
    """With its values in range and, if it is CSR, a sound and sorted pattern."""
    matrix = matrices.read(name, matrix)
    is_bool = isinstance(matrix, np.ndarray) and matrix.dtype == bool
    return matrix if is_bool else propagate(NO_SLP, matrix, name=name)


def _synapses(mask: np.ndarray | Csr) -> np.ndarray:
    return mask.places()[mask.values != 0] if isinstance(mask, Csr) else np.flatnonzero(mask)


def _on_synapses(update: Csr, synapses: np.ndarray) -> Csr:
    places = update.places()
    found = np.searchsorted(synapses, places)
    exists = np.append(synapses, -1)[found] == places
    values = np.zeros(len(synapses), update.values.dtype)
    values[found[exists]] = update.values[exists]
    return update.at(synapses, values)


def _refuse(name: str, matrix: np.ndarray | Csr, fault: int) -> NoReturn:
    if isinstance(matrix, np.ndarray):
        row, column = np.argwhere(~(np.abs(matrix) <= LIMIT))[0]
        value = matrix[row, column]
    elif fault == Fault.ROW_STARTS:
        raise ValueError(
            f"{name} is a malformed CSR matrix: its row pointers are {matrix.starts}, expected them to rise from 0 to "
            f"{len(matrix.values)}, the number of values"
        )
    else:
        outside = (matrix.indices < 0) | (matrix.indices >= matrix.shape[1])
        entry = np.argmax(outside if fault == Fault.COLUMN else ~(np.abs(matrix.values) <= LIMIT))
        row, column, value = matrix.rows()[entry], matrix.indices[entry], matrix.values[entry]
        if fault == Fault.COLUMN:
            raise ValueError(
                f"{name} is a malformed CSR matrix: row {row} has column {column}, expected 0 to {matrix.shape[1] - 1}"
            )
    raise ValueError(f"{name}[{row}, {column}] is {value}, expected a finite number of size up to {LIMIT:g}")
