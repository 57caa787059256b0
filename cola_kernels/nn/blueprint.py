"""From OnlineRNN's arguments to its design, its default settings and its first tensors. None of it looks at data."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cola_kernels import cells
from cola_kernels.nn.base import defaults_for
from cola_kernels.spec.checks import check_memory, check_rate, check_size, one_of
from cola_kernels.spec.design import RULES, SEQUENCE_LOSSES, UPDATES, Design, Layer
from cola_kernels.spec.losses import LOSSES
from cola_kernels.spec.settings import Settings

MAX_LAYERS = 256
MAX_WINDOW = 2**16
DEFAULT_WINDOW = 8
# With a loss at the last step alone, one update stands for a whole sequence's.
LAST_STEP_LR_FACTOR = 10


def _layers(config: dict[str, Any]) -> tuple[Layer, ...]:
    lists = {name: config[name] for name in ("cell", "hidden_size") if isinstance(config[name], list | tuple)}
    counts = {name: len(values) for name, values in lists.items()}
    if config["num_layers"] is not None:
        counts["num_layers"] = check_size("num_layers", config["num_layers"], MAX_LAYERS)
    if len(set(counts.values())) > 1:
        raise ValueError(f"the numbers of layers differ: {counts}; give one value for all layers, or one per layer")
    count = check_size("the number of layers", max(counts.values(), default=1), MAX_LAYERS)
    entries, sizes = (lists.get(name, [config[name]] * count) for name in ("cell", "hidden_size"))

    layers: list[Layer] = []
    inputs = check_size("input_size", config["input_size"])
    for entry, size in zip(entries, sizes, strict=True):
        cell, size = cells.resolve(entry), check_size("hidden_size", size)
        if size % cell.outputs:
            raise ValueError(f"hidden_size is {size}, expected a multiple of {cell.outputs}, the outputs of one unit")
        layers.append(Layer(cell, inputs, size // cell.outputs, bool(config["tokens"]) and not layers))
        inputs = size
    return tuple(layers)


def _rule(layers: tuple[Layer, ...], rule: str | None) -> str:
    lacking = [type(layer.cell).__name__ for layer in layers if layer.cell.under_cola == "unsupported"]
    rule = ("bptt" if lacking else "cola") if rule is None else one_of("rule", rule, RULES)
    if rule == "cola" and lacking:
        raise ValueError(f'COLA has no teaching signal for the {lacking[0]} cell; use rule="bptt" or "eprop"')
    if rule == "cola" and any(getattr(layer.cell, "learn_constants", None) for layer in layers):
        raise ValueError('COLA learns no constants; use rule="bptt" or "eprop", or leave learn_constants at None')
    return rule


def make_design(config: dict[str, Any]) -> Design:
    layers = _layers(config)
    rule = _rule(layers, config["rule"])
    usual_update, usual_window = ("normalized", 1) if rule == "cola" else ("adam", DEFAULT_WINDOW)
    update = usual_update if config["update"] is None else one_of("update", config["update"], UPDATES)
    if update not in (usual_update, "sgd"):
        raise ValueError(f"update is {update!r}, expected {usual_update!r} or 'sgd' with rule={rule!r}")
    window = usual_window if config["window"] is None else check_size("window", config["window"], MAX_WINDOW)
    if rule == "cola" and window > 1:
        raise ValueError(f'window is {window}, but COLA updates at every step; use rule="bptt" or "eprop"')
    design = Design(
        layers=layers,
        output_size=check_size("output_size", config["output_size"]),
        loss=LOSSES[one_of("loss", config["loss"], tuple(LOSSES))],
        update=update,
        rule=rule,
        window=window,
        sequence_loss=one_of("sequence_loss", config["sequence_loss"], SEQUENCE_LOSSES),
    )
    check_memory("the net", 4 * sum(math.prod(spec.shape) for spec in design.tensors), "use smaller sizes")
    return design


def max_slope(design: Design) -> float:
    return max(layer.cell.max_slope for layer in design.layers)


def default_settings(design: Design) -> Settings:
    """They follow the top layer's cell, which the readout reads."""
    top = design.layers[-1].cell
    settings = Settings(**top.cola_defaults(design.loss.scores), mu_max=0.9 / max_slope(design))
    if design.update != "normalized":
        settings = settings._replace(lr=top.adam_lr, readout_lr_ratio=1.0, weight_decay=0.0)
    elif design.sequence_loss == "last":
        settings = settings._replace(lr=LAST_STEP_LR_FACTOR * settings.lr)
    return defaults_for(design.update, settings)


def layer_lr_ratios(design: Design, given: Sequence[float] | None) -> tuple[float, ...]:
    fixed = [design.rule == "cola" and layer.cell.under_cola == "fixed" for layer in design.layers]
    if given is None:
        return tuple(0.0 if is_fixed else 1.0 for is_fixed in fixed)
    if not hasattr(given, "__len__") or len(given) != len(fixed):
        raise ValueError(f"layer_lr_ratios is {given!r}, expected {len(fixed)} numbers, one per layer")
    ratios = tuple(check_rate("layer_lr_ratios", ratio) for ratio in given)
    for index, ratio in enumerate(ratios):
        if ratio and fixed[index]:
            name = type(design.layers[index].cell).__name__
            raise ValueError(
                f'layer_lr_ratios[{index}] is {ratio}, expected 0: only "bptt" and "eprop" train an {name}'
            )
    return ratios


def initial_tensors(design: Design, gain: float | None) -> dict[str, Tensor]:
    """Drawn in fp32, so that a seed gives the same net in every type."""
    tensors = {spec.name: torch.zeros(spec.shape, dtype=torch.float32) for spec in design.tensors}
    if tensors["norms"].is_meta:  # as in ck.load, which needs only the shapes
        return tensors
    for index, layer in enumerate(design.layers):
        own_gain = layer.cell.default_gain if gain is None else gain
        fan = cells.Fan(inputs=layer.inputs, units=layer.units, tokens=layer.tokens, upper=index > 0, gain=own_gain)
        tensors[f"weight_l{index}"] = layer.cell.initial_weight(fan)
    H = design.layers[-1].outputs
    tensors["readout"][:, :-1] = torch.randn(design.outputs, H, dtype=torch.float32) * (1 / math.sqrt(H))
    for index, layer in enumerate(design.layers):
        if count := len(layer.cell.constants):
            tensors["neurons"][index, :count, : layer.units] = layer.cell.initial_constants(layer.units)
    return tensors
