"""Saving and loading, as safetensors. No code is ever run from a file.

A checkpoint holds the tensors of a model's `state_dict`. Its metadata has the format's number, the model's kind, and
as JSON its constructor's arguments, the rest of its state and the caller's notes.
"""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from cola_kernels.cpu.runtime import claim
from cola_kernels.storage.atomic import write_atomically
from cola_kernels.storage.blank import shapes_only
from cola_kernels.storage.values import Decoder, Encoder

FORMAT = 2
MOST_METADATA_BYTES = 50_000_000  # safetensors reads a header of 100 MB at most
OWN = "own"  # what a `config()` says in place of a module that the user built

_Kind = TypeVar("_Kind", bound=type)
_kinds: dict[str, Any] = {}


def register(kind: _Kind) -> _Kind:
    """Class decorator for a model with `config()`, `state_dict()` and `load_state_dict(state)`.

    `load` calls `kind.from_config(**config)`, or else `kind(**config)`. A torch Module is built without memory and then
    assigned the saved tensors, so a file cannot make it allocate more than the file holds. The `state_dict()` of any
    other object may hold whatever `storage.values` lists, registered models included.
    """
    _kinds[kind.__name__] = kind
    return kind


def save(net: Any, path: str | os.PathLike[str], *, notes: dict[str, Any] | None = None) -> None:
    """Writes the weights, statistics and settings. An earlier file stays whole until the new one is complete."""
    import safetensors.torch

    if not isinstance(notes, dict | None):
        raise TypeError(f"notes is a {type(notes).__name__}, expected a dict")
    encoder = Encoder(_describe)
    model = _describe(net, "", encoder)
    metadata = {
        "cola_kernels_format": str(FORMAT),
        "kind": model.pop("kind"),
        **{name: json.dumps(part) for name, part in model.items()},
        "notes": json.dumps(encoder.encode(notes or {}, "notes")),
    }
    if (size := len(json.dumps(metadata))) > MOST_METADATA_BYTES:
        raise ValueError(
            f"cannot save {path}: its notes and settings take {size:,} bytes, and the limit is "
            f"{MOST_METADATA_BYTES:,}; give long lists of numbers as arrays"
        )
    write_atomically(path, safetensors.torch.save(encoder.tensors, metadata))


def load(path: str | os.PathLike[str], *, device: torch.device | str = "cpu", **modules: torch.nn.Module) -> Any:
    """The model that `save` wrote, ready to go on learning.

    A file holds no code, so a part that the user built is passed in and gets its saved weights: `encoder=module`.
    """
    device = torch.device(device)
    with _opened(path) as (file, metadata), torch.inference_mode(False):
        model: dict[str, Any] = {"kind": metadata["kind"]}
        model |= {name: json.loads(metadata[name]) for name in metadata.keys() & {"config", "state", "flags"}}
        model.setdefault("state", {name: {"$": "tensor", "name": name} for name in file.keys()})  # noqa: SIM118
        decoder = Decoder(file, lambda part, decoder: _build(part, decoder, {}, device))
        return _build(model, decoder, modules, device)


def read_notes(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The `notes` that were given to `save`."""
    with _opened(path) as (file, metadata):
        decoder = Decoder(file, lambda part, decoder: _build(part, decoder, {}, torch.device("cpu")))
        return decoder.decode(json.loads(metadata["notes"]))


def _describe(net: Any, name: str, encoder: Encoder) -> dict[str, Any]:
    """A model as JSON values. Its tensors go to the encoder."""
    base = next((base for base in type(net).__mro__ if _kinds.get(base.__name__) is base), None)
    if base is None:
        raise TypeError(
            f"cannot save {name + ', ' if name else ''}a {type(net).__name__}, expected "
            f"{'plain values, arrays or ' if name else ''}one of {', '.join(_kinds)}"
        )
    config, state = net.config(), dict(net.state_dict())
    model = {"kind": base.__name__}
    if isinstance(net, torch.nn.Module):
        _check_comes_back(net, base, config, state)
        model["flags"] = encoder.encode(_flags(net), name)
    if type(net) is not base:
        raise TypeError(
            f"cannot save a {type(net).__name__}: it would come back as a plain {base.__name__}; "
            "decorate the class with @ck.checkpoint.register"
        )
    model["config"] = encoder.encode(config, f"{name}.config".lstrip("."))
    tensors = [value for value in state.values() if isinstance(value, Tensor)]
    with claim(tensors, writes=False):  # another thread's `learn` would change them half way through
        model["state"] = encoder.encode(state, name)
    return model


def _check_comes_back(net: torch.nn.Module, kind: Any, config: dict[str, Any], state: dict[str, Any]) -> None:
    """Refuses a module whose tensors are not those that its constructor makes."""
    own = {name: _stand_in(child) for name, child in net.named_children() if config.get(name) == OWN}
    expected = _shapes(_blank(kind, config | own).state_dict())
    found = _shapes(state)
    if differing := sorted({name for name, _ in expected ^ found}):
        raise ValueError(
            f"cannot save this {kind.__name__}: {', '.join(differing)} would not come back, being added, removed or "
            "resized since it was built. Make pruning or a parametrisation permanent first (prune.remove, "
            "parametrize.remove_parametrizations), or keep its state_dict() with torch.save"
        )


def _shapes(state: dict[str, Any]) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tuple(value.shape)) for name, value in state.items() if isinstance(value, Tensor)}


def _stand_in(module: torch.nn.Module) -> torch.nn.Module:
    """The same module, except that a constructor's `.to()` leaves its tensors alone."""
    twin = copy.copy(module)
    twin._apply = lambda *arguments, **options: twin  # type: ignore[method-assign]
    return twin


def _blank(kind: Any, config: dict[str, Any]) -> Any:
    with shapes_only():
        return getattr(kind, "from_config", kind)(**config)


def _flags(net: torch.nn.Module) -> dict[str, Any]:
    """What decides a module's behaviour and is in neither its config nor its state_dict."""
    parameters = dict(net.named_parameters(remove_duplicate=False))
    first_names = {id(parameter): name for name, parameter in net.named_parameters()}
    return {
        "training": {name: module.training for name, module in net.named_modules()},
        "requires_grad": {name: parameter.requires_grad for name, parameter in parameters.items()},
        "tied": {name: first for name, each in parameters.items() if (first := first_names[id(each)]) != name},
    }


def _restore_flags(net: torch.nn.Module, flags: dict[str, Any]) -> None:
    for name, first in flags["tied"].items():
        owner, _, attribute = name.rpartition(".")
        net.get_parameter(name)  # a file may name parameters alone
        setattr(net.get_submodule(owner), attribute, net.get_parameter(first))
    for name, module in net.named_modules():
        module.training = bool(flags["training"].get(name, module.training))
    for name, parameter in net.named_parameters():
        parameter.requires_grad_(flags["requires_grad"].get(name, parameter.requires_grad))


def _build(model: dict[str, Any], decoder: Decoder, modules: dict[str, torch.nn.Module], device: torch.device) -> Any:
    kind = _find_kind(model["kind"])
    config, state = decoder.decode(model["config"]) | modules, decoder.decode(model["state"])
    if not issubclass(kind, torch.nn.Module):
        estimator = getattr(kind, "from_config", kind)(**config)
        estimator.load_state_dict(state)
        return estimator
    net = _blank(kind, config)
    net.load_state_dict(state, assign=True)
    if "flags" in model:
        _restore_flags(net, model["flags"])
    return net.to(device)


def _find_kind(name: str) -> Any:
    if name not in _kinds and name in (estimators := import_module("cola_learn")).__all__:
        getattr(estimators, name)  # imports the estimator, which registers itself
    if name not in _kinds:
        raise ValueError(f"it holds a {name!r}, expected one of {', '.join(_kinds)}; import the module that defines it")
    return _kinds[name]


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[Any, dict[str, str]]]:
    """Whatever goes wrong inside becomes a ValueError that names the file."""
    import safetensors

    if not Path(path).is_file():
        raise FileNotFoundError(f"cannot load {path}: there is no such file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "cola_kernels_format" not in metadata:
                raise ValueError("it was not written by ck.save")
            if (version := int(metadata["cola_kernels_format"])) > FORMAT:
                raise ValueError(f"it has format {version}, newer than this release's {FORMAT}; upgrade cola-kernels")
            yield file, metadata
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot load {path}: it is empty, cut short or not a checkpoint ({error})") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None
