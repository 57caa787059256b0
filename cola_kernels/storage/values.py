"""Python values as JSON beside a table of tensors.

These come back as they were: None, booleans, numbers, text, lists, tuples, dicts, tensors, NumPy arrays, cells and
models. A NumPy scalar comes back as a Python number, and a path, a device or a dtype as its text. What JSON lacks is
written as an object with its type under the key "$".
"""

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cola_kernels import cells


class Encoder:
    """`describe(value, name, encoder)` turns a model into JSON values, and raises for anything else."""

    def __init__(self, describe: Callable[[Any, str, "Encoder"], dict[str, Any]]) -> None:
        self.describe = describe
        self.tensors: dict[str, Tensor] = {}

    def encode(self, value: Any, name: str) -> Any:
        """`name` says where the value lies, for messages and for its tensors' names."""
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            return float(value) if value.dtype.kind == "f" else value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, PurePath | torch.device | torch.dtype):
            return str(value)
        if isinstance(value, cells.Cell):
            return {"$": "cell", "config": self.encode(value.config(), name)}
        if isinstance(value, Tensor):
            return {"$": "tensor", "name": self._keep(value, name)}
        if np.ma.isMaskedArray(value):
            raise TypeError(f"cannot save {name}, a masked array; fill its gaps with NaN")
        if isinstance(value, np.ndarray | np.generic):
            return self._array(np.asarray(value), name)
        if isinstance(value, list | tuple):
            items = [self.encode(item, f"{name}.{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$": "tuple", "items": items}
        if isinstance(value, dict):
            encoded = {key: self.encode(item, f"{name}.{key}".lstrip(".")) for key, item in value.items()}
            if all(isinstance(key, str) and key != "$" for key in value):
                return encoded
            return {"$": "dict", "items": [[self.encode(key, name), item] for key, item in encoded.items()]}
        return {"$": "model"} | self.describe(value, name, self)

    def _array(self, array: np.ndarray, name: str) -> dict[str, Any]:
        if array.dtype.names:
            raise TypeError(f"cannot save {name}, an array of records; save each field by itself")
        header = {"$": "array", "dtype": array.dtype.str, "shape": list(array.shape)}
        if array.dtype.kind in "OT":
            return header | {"dtype": "O", "items": self.encode(array.ravel().tolist(), name)}
        content = np.frombuffer(array.tobytes(), np.uint8).copy()
        return header | {"name": self._keep(torch.from_numpy(content), name)}

    def _keep(self, tensor: Tensor, name: str) -> str:
        if tensor.is_meta:
            raise ValueError(f"cannot save {name}: it is on the meta device, and so has no values")
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return name


class Decoder:
    """`file` is an open safetensors file, and `build(described, decoder)` makes a model."""

    def __init__(self, file: Any, build: Callable[[dict[str, Any], "Decoder"], Any]) -> None:
        self.file = file
        self.build = build
        self.taken: set[str] = set()

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        match value.get("$"):
            case "tensor":
                return self._take(value["name"])
            case "array" if value["dtype"] == "O":
                return np.fromiter(self.decode(value["items"]), object).reshape(value["shape"])
            case "array":
                return np.frombuffer(self._take(value["name"]).numpy(), value["dtype"]).reshape(value["shape"])
            case "tuple":
                return tuple(self.decode(value["items"]))
            case "dict":
                return dict(self.decode(value["items"]))
            case "cell":
                return cells.resolve(self.decode(value["config"]))
            case "model":
                return self.build(value, self)
        return {key: self.decode(item) for key, item in value.items()}

    def _take(self, name: str) -> Tensor:
        """A copy that outlives the file. Each tensor is given once, so a small file cannot fill the memory."""
        if name in self.taken:
            raise ValueError(f"it uses the tensor {name!r} twice")
        self.taken.add(name)
        return self.file.get_tensor(name).clone()
