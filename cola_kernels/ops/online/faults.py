"""Turns a back end's fault codes into errors that name the cause."""

import torch
from torch import Tensor

from cola_kernels.spec.design import Design
from cola_kernels.spec.losses import LIMIT, NO_CLASS
from cola_kernels.spec.online import BAD_INPUT, DIVERGED, Batch, Faults, Model


def raise_faults(faults: Faults, design: Design, models: list[Model], batch: Batch, batch_first: bool) -> None:
    codes = faults if isinstance(faults, list) else faults.tolist()
    if not any(codes):
        return
    if BAD_INPUT in codes:
        check_values(batch, design, batch_first)
        check_constants(design, models)
        raise ValueError("the call held a value out of range, which has since been overwritten; nothing was changed")
    if DIVERGED in codes:
        raise diverged([index for index, code in enumerate(codes) if code == DIVERGED] if len(codes) > 1 else [])
    raise RuntimeError(
        "the GPU kernel's programs gave up waiting for each other, as can happen when other work shares the GPU; "
        "the weights are as they were before the call"
    )


def diverged(members: list[int]) -> FloatingPointError:
    where = f" in members {members} of the ensemble" if members else ""
    return FloatingPointError(
        f"learning diverged{where}: lower lr, or scale the inputs and targets to about 1. "
        "The weights are as they were before the call"
    )


def check_constants(design: Design, models: list[Model]) -> None:
    """Raises a ValueError that names the first of the cells' constants that is out of its range."""
    for member, model in enumerate(models):
        for index, layer in enumerate(design.layers):
            for row, constant in enumerate(layer.cell.constants):
                values = model.tensors["neurons"][index, row, : layer.units]
                outside = ~((values >= constant.low) & (values <= constant.high))
                if outside.any():
                    unit = int(outside.nonzero()[0])
                    owner = f" of member {member}" if len(models) > 1 else ""
                    expected = f"{constant.low:g} to {constant.high:g}"
                    if constant.low == constant.high:
                        expected = f"{constant.low:g}, since this cell does not use it"
                    raise ValueError(
                        f"neurons[{index}, {row}, {unit}]{owner}, the constant {constant.name}, is "
                        f"{float(values[unit]):g}, expected {expected}; nothing was changed"
                    )


def check_values(batch: Batch, design: Design, batch_first: bool, images: Tensor | None = None) -> None:
    """Raises a ValueError that names the first value which no back end accepts. Padding may hold anything.

    `images`, frames [T, B, C, Y, X] or stills [B, C, Y, X], takes the place of the batch's inputs.
    """
    steps, _ = batch.size(design.tokens)
    in_range = f"a finite value within +-{LIMIT:g}"

    def refuse(name: str, values: Tensor, good: Tensor, expected: str, time_axis: int | None = None) -> None:
        """`time_axis` counts from the end. The rows' axis follows it."""
        if time_axis is not None and batch.lengths is not None:
            padding = torch.arange(steps, device=good.device)[:, None] >= batch.lengths[..., None, :]
            good = good | padding.reshape(padding.shape + (1,) * (-2 - time_axis))
        if good.all():
            return
        position = [int(i) for i in torch.unravel_index(good.flatten().byte().argmin(), good.shape)]
        position = position[good.dim() - values.dim() :]
        value = values[tuple(position)].item()
        if time_axis is not None and batch_first:
            position[time_axis], position[time_axis + 1] = position[time_axis + 1], position[time_axis]
        raise ValueError(f"{name}{position} is {value}, expected {expected}; nothing was changed")

    def within(values: Tensor, low: float, high: float) -> Tensor:
        values = values if values.is_floating_point() else values.double()
        return (values >= low) & (values <= high)

    if batch.lengths is not None:
        refuse("lengths", batch.lengths, within(batch.lengths, 0, steps), f"0 to T = {steps}")
    if images is not None:
        refuse("inputs", images, within(images, -LIMIT, LIMIT), in_range, -5 if images.dim() == 5 else None)
    elif design.tokens:
        last = design.input_size - 1
        refuse("inputs", batch.inputs, within(batch.inputs, 0, last), f"a token id from 0 to {last}", -2)
    else:
        refuse("inputs", batch.inputs, within(batch.inputs, -LIMIT, LIMIT), in_range, -3)
    if batch.targets is not None:
        loss = design.loss
        if not loss.ids:
            good = within(batch.targets, loss.low, loss.high) | batch.targets.isnan()
            values = in_range if loss.high == LIMIT else f"a value from {loss.low:g} to {loss.high:g}"
            expected, axis = f"{values}, or NaN for no target", -3
        else:
            last = design.output_size - 1
            good = within(batch.targets, 0, last) | within(batch.targets, NO_CLASS, NO_CLASS)
            expected, axis = f"a class id from 0 to {last}, or {NO_CLASS} for no target", -2
        if batch.per_sequence and batch.lengths is not None:
            empty = batch.lengths == 0
            good = good | (empty if loss.ids else empty[..., None])
        refuse("targets", batch.targets, good, expected, None if batch.per_sequence else axis)
    if batch.step_weights is not None:
        refuse("step_weights", batch.step_weights, within(batch.step_weights, 0, LIMIT), f"0 to {LIMIT:g}", -2)
    if batch.schedule is not None:
        refuse("lr", batch.schedule, batch.schedule.isfinite() & (batch.schedule >= 0), "a finite value of at least 0")
    if batch.state is not None:
        refuse("state", batch.state, batch.state.isfinite(), "a finite value")
