"""Brings what users saved with an earlier release up to date: state_dicts, pickles and sequence states.

A checkpoint is a config and a state_dict, so it needs nothing of its own. Each function here leaves what is already
current as it is. tests/checkpoints holds files of every released format.
"""

import sys
from collections import namedtuple
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cola_kernels.ops.conv.encoders import averaged_tensors
from cola_kernels.spec import forecast

# Format 1: OnlineRNN, EGRU and Ensemble


def _former_module(name: str, **classes: type) -> None:
    """Lets pickle find classes that no longer exist."""
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(classes)


_Design1 = namedtuple("_Design1", "cell input_size hidden_size output_size num_layers tokens loss update")
_former_module("cola_kernels.job", Design=_Design1)


def _is_a(module: torch.nn.Module, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__ == "cola_kernels" for kind in type(module).__mro__)


def _egru_tensors(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1's EGRU as a format 1 OnlineRNN would hold it."""
    K, H = len(old["readout"]), len(old["threshold"])
    mass, error, post = old["readout_norms"].unbind()
    return {
        "weight_l0": old["weight"],
        "readout": old["readout"],
        "stats": torch.cat([old["stats"], old["norms"][2:].view(3, H)])[None],
        "norms": torch.stack([mass, error / K, post, old["norms"][1]]),
        "neurons": old["threshold"][None, None],
    }


def _online_tensors(old: dict[str, Any], design: Any) -> dict[str, Any]:
    """The average starts at the weights, so the net gives its old outputs."""
    tensors = _egru_tensors(old) if "readout_norms" in old else dict(old)
    norms = tensors["norms"]
    tensors["norms"] = torch.cat([norms[:3], norms.new_zeros(2), norms[3:]])
    added = [spec for spec in design.tensors if spec.name.endswith("_lead") or spec.name.startswith("centre_")]
    return tensors | {spec.name: norms.new_zeros(spec.shape) for spec in added}


def upgrade_state_dict(module: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Changes, in place, the entries of one module that is about to load them."""
    if _is_a(module, "ConvRNN") and prefix + "readout_norms" in state_dict:
        _upgrade_conv_tensors(module, state_dict, prefix, module.encoder)
    if _is_a(module, "OnlineRNN"):
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if "readout_norms" in own or ("norms" in own and len(own["norms"]) == 3 + module.num_layers):
            for name in own:
                del state_dict[prefix + name]
            state_dict.update({prefix + name: value for name, value in _online_tensors(own, module.design).items()})


def _online_pickle(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    old, form = state.pop("design"), state.pop("form", None)
    config = old._asdict() | state.pop("settings")._asdict()
    config |= {"cell": old.cell.lower(), "rule": "cola", "window": 1, "sequence_loss": "all", "layer_lr_ratios": None}
    config |= {"gain": state.pop("gain"), "batch_first": state.pop("batch_first") if form is None else form[3]}
    for name in ("_weight_names", "sizes", "input_size", "hidden_size", "averaged"):
        state.pop(name, None)

    module.configure(config)
    tensors = _online_tensors(state["_parameters"] | state["_buffers"], module.design)
    weights = [spec.name for spec in module.design.tensors if spec.is_weight]
    state["_parameters"] = {name: tensors.pop(name) for name in weights} | {
        name: tensors.pop(name) for name in state["_parameters"] if name in tensors
    }
    return state | {"_buffers": tensors, "config": config}


def _rnn_pickle(state: dict[str, Any]) -> dict[str, Any]:
    state = {name: value for name, value in state.items() if name != "_unchecked"}
    cell = {"cell": "ReLU" if state["nonlinearity"] == "relu" else "Tanh"}
    rule = state.pop("_rule")
    return state | {"cell": cell, "rule": rule, "settings": state["settings"]._asdict()}


def upgrade_pickle(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    """From the `__dict__` of a format 1 module to what its `__getstate__` gives today."""
    if _is_a(module, "OnlineRNN"):
        return _online_pickle(module, state)
    if _is_a(module, "RNN"):
        return _rnn_pickle(state)
    if _is_a(module, "ConvRNN"):
        return _conv_pickle(module, state)
    raise TypeError(f"cannot read this pickle of a {type(module).__name__}")


def upgrade_state(module: Any, state: Any) -> Any:
    """Format 1's EGRU had one layer, and its states lacked the layers' axis."""
    if isinstance(state, Tensor) and state.dim() == 3 and _is_a(module, "EGRU"):
        return state[None]
    return state


# Format 1: ConvRNN

_former_module("cola_kernels.nn.conv_encoder", HalvingConv=torch.nn.Conv2d)


def _upgrade_conv_tensors(module: Any, tensors: dict[str, Any], prefix: str, encoder: torch.nn.Module) -> None:
    """In place. The average starts at the weights, so the net gives its old outputs."""
    mass, error, post = tensors.pop(prefix + "readout_norms").unbind()
    norms, zero = tensors[prefix + "norms"], torch.zeros_like(mass)
    tensors[prefix + "stats"] = torch.cat([tensors[prefix + "stats"], norms[None, 2:]])
    tensors[prefix + "norms"] = torch.stack([mass, error / module.output_size, post, zero, zero, norms[1]])
    if module.head.averaged:
        H, F = module.hidden_channels, module.feature_channels
        shapes: dict[str, tuple[int, ...]] = {"weight": (H, 3, 3, H), "input_weight": (H, 3, 3, F), "bias": (H,)}
        shapes["readout"] = module.output_size, H + 1
        shapes["encoder"] = (sum(tensor.numel() for tensor in averaged_tensors(encoder)),)
        tensors.update({f"{prefix}{name}_lead": norms.new_zeros(shape) for name, shape in shapes.items()})


def _conv_pickle(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state, _buffers=dict(state["_buffers"]))
    old = state.pop("design")
    config = state.pop("sizes") | state.pop("settings")._asdict() | {"loss": old.loss, "update": old.update}
    config |= {name: state.pop(name) for name in ("gain", "feature_channels")}
    for name in ("in_channels", "hidden_channels", "_map_sizes", "averaged"):
        state.pop(name, None)
    module.configure(config)
    _upgrade_conv_tensors(module, state["_buffers"], "", state["_modules"]["encoder"])
    return state | {"config": config}


# Format 1: SLP


def upgrade_slp_options(options: Any) -> dict[str, Any]:
    """A pickled Network held an Options object."""
    return options if isinstance(options, dict) else vars(options)


def upgrade_slp_classifier(model: Any) -> None:
    """A fitted SLPClassifier took its features as they were, from 0 to 1."""
    if hasattr(model, "net_") and not hasattr(model, "low_"):
        zeros = torch.zeros(model.n_features_in_, dtype=torch.float64).numpy()
        vars(model).update(low_=zeros, high_=zeros + 1, _ranges_are_fixed=True, _built_with=model._settings())


# Format 1: cola_learn.SequenceClassifier, and the models of `cola-kernels train npz`

_CLIP1, _KEPT_SEQUENCES = 10, 256
_ADDED_ARGUMENTS = {"class_weight": None, "channels_first": False}


def upgrade_classifier(state: dict[str, Any]) -> dict[str, Any]:
    """From a pickled `__dict__` to what `__getstate__` gives today. The scaler clips until it learns more."""
    if "_scaler" not in state:
        return state if "channels_first" in state else state | _ADDED_ARGUMENTS
    state = dict(state)
    old, net, names = vars(state.pop("_scaler")), state.pop("net_"), state.pop("_names")
    mean, deviation = old["mean"], np.sqrt(old["variance"])
    # What it had seen stands in the new scaler's sample as so many sequences with its moments.
    seen = max(1, round(old["count"].max() / (16 * state["window_"])))
    kept = min(seen, _KEPT_SEQUENCES)
    summary = [*(mean + distance * deviation for distance in (-5, -2, 0, 2, 5)), mean, old["variance"]]
    scaler = {
        "power": old["deviation"] ** 2,
        "keep_silence": False,
        "centre": mean,
        "scale": old["deviation"] / np.where(deviation > 0, deviation, np.inf),
        "knee": np.full(len(mean), _CLIP1 * old["deviation"]),
        "growth": 0.0,
        "range": np.full((2, len(mean)), np.nan),
        "seen": seen,
        "summaries": np.array(summary)[:, None].repeat(kept, axis=1),
        "tickets": (np.arange(kept) + 0.5) / seen,
    }
    state["_model"] = {
        "net": net,
        "scaler": scaler,
        "window": state.pop("window_"),
        "seed": state.pop("_seed"),
        "steps": state.pop("n_updates_"),
        "slope": 1.0,
        "seen": seen,
        "mean_weight": 1.0,
        "target_mean": np.zeros(len(state["classes_"])),
        "target_variance": np.zeros(len(state["classes_"])),
    }
    settings = ("hidden_size", "num_layers", "cell", "window", "gain", "device", "lr", "mu_max")
    return state | {
        **_ADDED_ARGUMENTS,
        "cell_": state["cell"],
        "_layout": (len(mean), names and [str(name) for name in names], None),
        "_settings": {name: state[name] for name in settings},
    }


def upgrade_npz_notes(notes: dict[str, Any]) -> dict[str, Any]:
    """Format 1's models read one step at a time, standardised without a limit."""
    if "inputs" not in notes:
        return notes
    notes = dict(notes)
    old = notes.pop("inputs")
    mean, deviation = np.broadcast_arrays(np.ravel(old["mean"]), np.ravel(old["deviation"]))
    scaler = {"centre": mean.tolist(), "scale": (1 / deviation).tolist(), "knee": [1e30] * len(mean), "growth": 0.0}
    return notes | {"scaler": scaler | {"range": [0.0, 0.0]}, "window": 1}


# Format 1: the models of `cola-kernels train cifar10-dvs`


def format_1_cifar_layout(counts: np.ndarray) -> np.ndarray:
    """CIFAR10-DVS frames [N, T, P, Y, X] as those models saw them: in the sensor's raw order."""
    return np.ascontiguousarray(counts[:, :, ::-1, ::-1, ::-1].swapaxes(3, 4))


# Format 1: Forecaster

# The first numbers in a channel's row. Its changes follow from place 24, and then its three regressions.
_CHANNEL_1 = (
    *("last", "samples", "mean", "variance", "moves", "power", None, "missing", "repeats"),
    *("jumped", "jump_from", "jump_to", "follows_jumps", "lessons", None, None, None, None, None),
    *("excess", "sequel_sum", "sequel_weight"),
)
_ERRORS_1 = slice(14, 19)  # of no change, the three regressions and the net


def _forecaster_rows(state: forecast.State, rows: np.ndarray) -> None:
    channels, changes, outputs = state.live["channels"], state.live["changes"], state.sizes.outputs
    for place, name in enumerate(_CHANNEL_1):
        if name:
            channels[name] = rows[:, place]
    start = 24 + changes.shape[1]
    changes[:] = rows[:, 24:start]
    for index, name in enumerate(forecast.REGRESSIONS[:3]):
        covariance = state.parts[f"{name}_covariance"]
        _, terms, width = covariance.shape
        if rows[0, start + 1]:  # it has begun
            state.parts["totals"]["mean_error"][:, index] = rows[:outputs, start]
            block = rows[:outputs, start + 8 : start + 8 + (1 + terms) * width].reshape(outputs, 1 + terms, width)
            state.live[name], covariance[:] = block[:, 0], block[:, 1:]
        start += 8 + (1 + terms) * width

    # The last samples, which the changes give, are all the history there is.
    count = int(min(changes.shape[1], channels["samples"].max()))
    levels = channels["last"][:, None] - (changes.cumsum(axis=1) - changes)[:, :count]
    state.parts["history"][:, :count] = np.where(channels["samples"][:, None] > 0, levels[:, ::-1], np.nan)
    channels["last_sample"] = channels["last"]
    channels["recent"] = channels["last"][:, None]
    state.seen = count

    # One step ahead the experts keep their shares. Further on, all trust goes to that blend fed back on itself.
    errors, bands = rows[:outputs, _ERRORS_1], state.parts["bands"]
    step_errors = np.hstack([errors, errors[:, :1].repeat(len(forecast.LEVEL_MODELS), axis=1)])
    bands["errors"][:, 0, 0, forecast.CALM] = step_errors
    bands["errors"][:, 0, 0, forecast.EVENT] = 0.8 * step_errors  # the calm errors add the rest
    bands["errors"][:, :, 1:, :, 0] = 1e-3
    least = errors.min(axis=1) if state.sizes.lags else errors[:, [0, -1]].min(axis=1)
    typical = np.where(least > 0, 0.8 * np.sqrt(least / 50), 1)  # the errors were sums of about 50 squares
    bands["typical_error"][:, 0, 0] = channels["typical_error"][:outputs] = typical
    bands["lessons"][:, 0, 0] = np.minimum(channels["lessons"][:outputs], 50)


def _forecaster_net(state: forecast.State, net: Any, hidden: Tensor | None) -> None:
    """Least squares takes over from the trained readout, and moves it gently at first."""
    H, weights, readout = state.sizes.hidden, net.weights(), net.readout.numpy()
    state.parts["net"][:, :H] = torch.cat([weights.hh.T, weights.xh.T, weights.bias[None]]).numpy()
    state.live["hidden"][:H] = 0 if hidden is None else hidden[0, 0, 0].numpy()
    state.live["net"][:, 0] = readout[:, -1]
    state.live["net"][:, 1 + forecast.FEATURES :][:, :H] = readout[:, :-1]
    state.parts["net_covariance"] *= 0.1


def upgrade_forecaster(old: dict[str, Any]) -> dict[str, Any]:
    """From the `__dict__` of a format 1 Forecaster to what its `__getstate__` gives today."""
    attributes = {name: value for name, value in old.items() if not name.startswith("_") and name != "net_"}
    if "net_" not in old:
        return attributes | {"_learnt": {}}
    rows = old["_channels"].numpy()
    sizes = forecast.Sizes(len(rows), old["n_outputs_"], old["_lags"], old["net_"].hidden_size)
    state = forecast.State(sizes)
    _forecaster_rows(state, rows)
    _forecaster_net(state, old["net_"], old["_state"])
    learnt = state.saved() | {"next_refit": state.seen + 48, "clock": {}, "flat": old["_flat"]}
    learnt |= {"columns": old["_y_names"], "outside_columns": old["_x_names"]}
    return attributes | {"hidden_size": sizes.hidden, "lags": sizes.lags, "_learnt": learnt}
