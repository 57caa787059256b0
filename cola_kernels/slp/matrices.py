"""Between users' matrices (NumPy, SciPy or torch; dense or CSR) and the arrays that the kernels take."""

from typing import Any, NamedTuple

import numpy as np
import torch

from cola_kernels.spec.checks import check_memory

LONGEST_SIDE = 2**30
_REALS = (np.dtype(np.float32), np.dtype(np.float64))
_INDICES = (np.dtype(np.int32), np.dtype(np.int64))


class Csr(NamedTuple):
    """Its arrays have the right types and lengths. Their contents are for the kernel to check."""

    shape: tuple[int, int]
    starts: np.ndarray
    indices: np.ndarray
    values: np.ndarray

    def rows(self) -> np.ndarray:
        return np.repeat(np.arange(self.shape[0]), np.diff(self.starts))

    def places(self) -> np.ndarray:
        """Where each entry is in the flattened matrix."""
        return self.rows() * self.shape[1] + self.indices

    def at(self, places: np.ndarray, values: np.ndarray) -> "Csr":
        """A matrix like this one with other entries; `places` ascend."""
        rows, columns = np.divmod(places, max(self.shape[1], 1))
        starts = np.searchsorted(rows, np.arange(self.shape[0] + 1))
        kind = self.indices.dtype if len(places) < 2**31 else np.int64
        return Csr(self.shape, starts.astype(kind), columns.astype(kind), values.astype(self.values.dtype))

    def canonical(self) -> "Csr":
        """With sorted rows, and duplicates summed as SciPy sums them."""
        places, groups = np.unique(self.places(), return_inverse=True)
        return self.at(places, np.bincount(groups, self.values))


def to_numpy(values: Any) -> np.ndarray:
    """On the host, and without a copy where that is possible. A masked value becomes NaN."""
    if isinstance(values, torch.masked.MaskedTensor):
        values = np.ma.array(to_numpy(values.get_data()), mask=~to_numpy(values.get_mask()))
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    array: Any = np.ma.asarray(values) if isinstance(values, list | tuple) else np.asanyarray(values)
    if np.ma.is_masked(array):
        return array.astype(np.promote_types(array.dtype, np.float32)).filled(np.nan)
    return np.asarray(array)


def as_real(name: str, values: np.ndarray) -> np.ndarray:
    """As float32 or float64, in the machine's byte order and alignment."""
    if values.dtype in _REALS and values.flags.aligned:
        return values
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{name} has type {values.dtype}, expected real numbers")
    return values.astype(np.float32 if values.dtype.kind == "f" and values.itemsize <= 4 else np.float64)


def _as_indices(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype in _INDICES and values.flags.c_contiguous and values.flags.aligned:
        return values
    if values.dtype.kind not in "iu":
        raise ValueError(f"{name} is a malformed CSR matrix: its indices have type {values.dtype}, expected integers")
    return values.astype(np.int64)


def read(name: str, matrix: Any) -> np.ndarray | Csr:
    """A dense matrix keeps its type and strides."""
    if isinstance(matrix, torch.Tensor) and matrix.layout != torch.strided:
        if matrix.layout != torch.sparse_csr:
            raise TypeError(f"{name} has layout {matrix.layout}, expected dense or CSR; call .to_sparse_csr()")
        starts, indices, values = map(to_numpy, (matrix.crow_indices(), matrix.col_indices(), matrix.values()))
    elif hasattr(matrix, "tocsr"):
        if matrix.format != "csr":
            raise TypeError(f"{name} has format {matrix.format!r}, expected dense or CSR; call .tocsr()")
        starts, indices, values = matrix.indptr, matrix.indices, matrix.data
    else:
        matrix, starts = to_numpy(matrix), None
    shape = tuple(matrix.shape)
    if len(shape) != 2:
        raise ValueError(f"{name} has shape {list(shape)}, expected a matrix ([pre, post])")
    if starts is None:
        check_memory(f"the result for {name}", 4 * matrix.size, "pass a CSR matrix")
        return matrix
    if max(shape) > LONGEST_SIDE:
        raise ValueError(f"{name} has shape {list(shape)}, expected at most {LONGEST_SIDE:,} neurons on each side")
    if starts.shape != (shape[0] + 1,) or indices.shape != values.shape or values.ndim != 1:
        raise ValueError(
            f"{name} is a malformed CSR matrix: it has {starts.size} row pointers, {indices.size} column indices and "
            f"{values.size} values, expected {shape[0] + 1} row pointers and one index for each value"
        )
    values = np.ascontiguousarray(as_real(name, values))
    return Csr(shape, _as_indices(name, starts), _as_indices(name, indices), values)


def like(original: Any, result: np.ndarray | Csr) -> Any:
    """The result as the kind of matrix that the user gave, on its device and sharing no memory with it."""
    if isinstance(original, torch.Tensor):
        dtype = original.dtype if original.is_floating_point() else None
        if isinstance(result, np.ndarray):
            return torch.from_numpy(result).to(original.device, dtype)
        starts = torch.from_numpy(result.starts.astype(result.indices.dtype))
        parts = starts, torch.from_numpy(result.indices.copy()), torch.from_numpy(result.values).to(dtype=dtype)
        return torch.sparse_csr_tensor(*parts, result.shape, device=original.device, check_invariants=False)
    if isinstance(result, np.ndarray):
        return result
    # SciPy's constructor, and even copy.copy, would take longer than the kernel on a small matrix.
    matrix = object.__new__(type(original))
    vars(matrix).update(vars(original))
    matrix.indptr, matrix.indices, matrix.data = result.starts.copy(), result.indices.copy(), result.values
    return matrix
