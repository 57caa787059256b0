"""Checks the shapes, types and devices of a call's arguments, and turns them into a time-major Batch."""

import warnings
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cola_kernels.spec.checks import check_rate
from cola_kernels.spec.design import Design
from cola_kernels.spec.losses import NO_CLASS
from cola_kernels.spec.online import Batch

Data = Tensor | np.ndarray | list[Any]

_INTEGERS = frozenset({torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
_READABLE = _INTEGERS | {torch.float32, torch.float64}  # by every back end, without a copy


class Form(NamedTuple):
    """What a layer expects of its arguments."""

    features: tuple[int, ...]  # the shape of one input; () for a token id
    target: tuple[int, ...]  # the shape of one target; () for a class id
    state: tuple[int, ...]  # the shape of a state, without the rows' axis, which is its last but one
    batch_first: bool
    trace_planes: int = 0  # which a state may have after its others

    @staticmethod
    def of(design: Design, batch_first: bool) -> "Form":
        return Form(
            features=() if design.tokens else (design.input_size,),
            target=() if design.loss.ids else (design.output_size,),
            state=(len(design.layers), design.planes, design.width),
            batch_first=batch_first,
            trace_planes=design.trace_planes,
        )

    def state_shape(self, state: Any, rows: int) -> tuple[int, ...]:
        """The shape that `state` should have: with traces if it has more planes than one without."""
        *outer, planes, width = self.state
        if self.trace_planes and isinstance(state, Tensor) and state.dim() > 2 and state.shape[-3] > planes:
            planes += self.trace_planes
        return *outer, planes, rows, width


def as_tensor(name: str, value: Any, device: torch.device, ids: bool = False) -> Tensor:
    """Shares the caller's memory wherever a back end can read it as it is. `ids` are classes or tokens."""
    if isinstance(value, torch.masked.MaskedTensor):
        value = np.ma.array(value.get_data().numpy(force=True), mask=~value.get_mask().numpy(force=True))
    if not isinstance(value, Tensor):
        value = from_numpy(name, _unmasked(name, value, ids)).to(device)
    elif value.device != device:
        raise ValueError(f"{name} is on {value.device}, expected {device} like the layer; use {name}.to('{device}')")
    if value.dtype not in _READABLE:
        if value.is_complex():
            raise TypeError(f"{name} is {value.dtype}, expected real numbers")
        value = value.float() if value.is_floating_point() else value.long()
    if value.layout is not torch.strided:
        return value.to_dense()
    return value.resolve_neg()


def _unmasked(name: str, value: Any, ids: bool) -> np.ndarray:
    """A masked value is a missing one: no target, and an error in a live input."""
    array: Any = np.ma.asarray(value) if isinstance(value, list | tuple) else np.asanyarray(value)
    if not np.ma.is_masked(array) or array.dtype.kind not in "biuf":
        return np.asarray(array)
    if name in ("lengths", "resets"):
        raise ValueError(f"{name} has masked values, expected one for every row")
    if ids and array.dtype.kind != "f":
        return array.astype(np.int64).filled(NO_CLASS)
    return array.astype(np.promote_types(array.dtype, np.float32)).filled(np.nan)


def from_numpy(name: str, array: np.ndarray) -> Tensor:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} holds {array.dtype}, expected a tensor or an array of real numbers")
    if not array.dtype.isnative or not array.flags.aligned or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch fears a write; there is none
        return torch.from_numpy(array)


def _wrong_shape(name: str, tensor: Tensor, *expected: tuple[Any, ...], advice: str = "") -> ValueError:
    shapes = " or ".join("[" + ", ".join(map(str, shape)) + "]" for shape in expected)
    return ValueError(f"{name} has shape {list(tensor.shape)}, expected {shapes}{advice}")


def _require_integers(name: str, tensor: Tensor, meaning: str) -> None:
    if tensor.dtype not in _INTEGERS and tensor.numel():
        raise TypeError(f"{name} is {tensor.dtype}, expected integers: {meaning}")


def _check_inputs(form: Form, inputs: Tensor, lead: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the leading axes, as the caller orders them."""
    shape, axes = tuple(inputs.shape), len(lead) + 2
    if shape[axes:] != form.features or len(shape) < axes or shape[: axes - 2] != lead:
        expected = (*lead, *("BT" if form.batch_first else "TB"), *form.features)
        if len(form.features) == 1 and len(shape) == axes + 1 and shape[-1] != expected[-1]:
            layout = ", ".join(map(str, expected))
            raise ValueError(f"inputs has {shape[-1]} features, expected {expected[-1]} ([{layout}])")
        raise _wrong_shape("inputs", inputs, expected)
    if not form.features:
        _require_integers("inputs", inputs, "token ids")
    return shape[:axes]


def check_state(state: Any, shape: tuple[int, ...], like: Tensor) -> Tensor:
    if not isinstance(state, Tensor):
        raise TypeError(f"state is a {type(state).__name__}, expected the tensor that an earlier call returned")
    if state.shape != shape:
        advice = f": it must come from a layer of the same cell and sizes, at this call's batch size of {shape[-2]}"
        raise _wrong_shape("state", state, shape, advice=advice)
    if state.device != like.device:
        raise ValueError(f"state is on {state.device}, expected {like.device} like the layer; use state.to()")
    return state if state.dtype == like.dtype else state.to(like.dtype)


def read_lr(lr: Any) -> tuple[float | None, Any]:
    """Splits a call's `lr` into the number that replaces the layer's and a schedule that multiplies it."""
    if isinstance(lr, float | int | Real) or getattr(lr, "ndim", None) == 0:
        if torch.compiler.is_compiling():  # as a number, each new value would compile the graph again
            return 1.0, torch.ones((), dtype=torch.float64) * lr
        return check_rate("lr", lr), None
    return (None, None) if lr is None else (1.0, lr)


def make_batch(
    form: Form,
    like: Tensor,
    inputs: Data,
    state: Tensor | None = None,
    lengths: Data | None = None,
    resets: Data | None = None,
    targets: Data | None = None,
    step_weights: Data | None = None,
    schedule: Data | None = None,
    members: tuple[int, ...] = (),
    shared: bool = True,
) -> Batch:
    """`like` has the layer's type and device. `members` is (M,) for an ensemble."""
    device, lead = like.device, () if shared else members
    inputs = as_tensor("inputs", inputs, device, ids=not form.features)
    grid, axis = _check_inputs(form, inputs, lead), len(lead)
    T, B = (grid[-1], grid[-2]) if form.batch_first else grid[-2:]
    per_sequence = False

    def time_major(tensor: Tensor) -> Tensor:
        return tensor.transpose(axis, axis + 1) if form.batch_first else tensor

    if state is not None:
        state = check_state(state, (*members, *form.state_shape(state, B)), like)
    if lengths is not None:
        lengths = as_tensor("lengths", lengths.to(device) if isinstance(lengths, Tensor) else lengths, device)
        _require_integers("lengths", lengths, "each row's number of steps")
        if lengths.shape != (*lead, B):
            raise _wrong_shape("lengths", lengths, (*lead, B))
    if resets is not None:
        resets = as_tensor("resets", resets, device)
        if resets.shape != grid:
            raise _wrong_shape("resets", resets, grid)
        resets = time_major(resets if resets.dtype == torch.bool else resets != 0)
    if targets is not None:
        targets = as_tensor("targets", targets, device, ids=not form.target)
        if not form.target:
            _require_integers("targets", targets, 'class ids; to fit real values, use loss="mse"')
        per_sequence = targets.shape != grid + form.target
        if not per_sequence:
            targets = time_major(targets)
        elif targets.shape != (*lead, B, *form.target):
            raise _wrong_shape("targets", targets, grid + form.target, (*lead, B, *form.target))
        elif resets is not None:
            raise ValueError("resets cannot go with one target per sequence; give a target for every step")
    if step_weights is not None:
        step_weights = as_tensor("step_weights", step_weights, device)
        if step_weights.shape == grid:
            step_weights = time_major(step_weights)
        elif step_weights.shape in ((T,), (*lead, T)):
            step_weights = step_weights[..., None].expand(*step_weights.shape, B)
        else:
            raise _wrong_shape("step_weights", step_weights, (*lead, T), grid)
    if schedule is not None:
        schedule = as_tensor("lr", schedule.to(device) if isinstance(schedule, Tensor) else schedule, device)
        if not schedule.dim():
            schedule = schedule.expand(T)
        if schedule.shape not in ((T,), (*lead, T)):
            raise _wrong_shape("lr", schedule, (*lead, T), advice=", or a single number")
    return Batch(
        inputs=time_major(inputs),
        state=state,
        lengths=lengths,
        resets=resets,
        targets=targets,
        step_weights=step_weights,
        schedule=schedule,
        per_sequence=per_sequence,
    )
