"""Saving and loading, as safetensors. No code is ever run from a file.

A checkpoint holds the model's `state_dict`. Its metadata has the format's number, the model's kind, its constructor's
arguments as JSON, and the caller's notes as JSON.
"""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

FORMAT = 1

_Kind = TypeVar("_Kind", bound=type)
_kinds: dict[str, Any] = {}


def register(kind: _Kind) -> _Kind:
    """Class decorator for a torch Module with a `config()` method that returns JSON values.

    `load` calls `kind.from_config(**config)`, or else `kind(**config)`, on the meta device and then assigns the saved
    tensors. So a file cannot make it allocate more than the file holds.
    """
    _kinds[kind.__name__] = kind
    return kind


def save(net: Any, path: str | os.PathLike[str], *, notes: dict[str, Any] | None = None) -> None:
    """Writes the weights, statistics and settings. An earlier file stays whole until the new one is complete."""
    import safetensors.torch

    kind = next((base.__name__ for base in type(net).__mro__ if _kinds.get(base.__name__) is base), None)
    if kind is None:
        raise TypeError(f"cannot save a {type(net).__name__}, expected one of {', '.join(_kinds)}")
    metadata = {"cola_kernels_format": str(FORMAT), "kind": kind, "config": json.dumps(net.config())}
    tensors = {name: t.to("cpu", copy=True).contiguous() for name, t in net.state_dict().items()}
    write_atomically(path, safetensors.torch.save(tensors, metadata | {"notes": json.dumps(notes or {})}))


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def load(path: str | os.PathLike[str], *, device: torch.device | str = "cpu", **modules: torch.nn.Module) -> Any:
    """The model that `save` wrote, ready to go on learning.

    A file holds no code, so a part that the user built is passed in and gets its saved weights: `encoder=module`.
    """
    with _opened(path) as (file, metadata):
        if (kind := _kinds.get(metadata["kind"])) is None:
            raise ValueError(f"it holds a {metadata['kind']!r}, expected one of {', '.join(_kinds)}")
        with torch.device("meta"):
            net = getattr(kind, "from_config", kind)(**json.loads(metadata["config"]) | modules)
        net.load_state_dict({name: file.get_tensor(name).clone() for name in file.offset_keys()}, assign=True)
    return net.to(device)


def read_notes(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The `notes` that were given to `save`."""
    with _opened(path) as (_, metadata):
        return json.loads(metadata["notes"])
