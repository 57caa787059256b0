"""What the layers that learn online have in common: their settings, their precision, their pickles and their result."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from cola_kernels import migrations
from cola_kernels.spec.settings import Settings
from cola_kernels.torch_private import in_data_parallel

_Kind = TypeVar("_Kind", bound=type)


class Result(NamedTuple):
    """What `learn` returns."""

    outputs: Tensor | None  # each made before its step's update; None with return_outputs=False
    loss: Tensor
    state: Tensor

    def check(self) -> None:
        """After a CUDA graph's replay, raises what an eager call would have raised."""


class CapturedResult(Result):
    """The result of a call whose fault codes are still on the device."""

    raise_faults: Callable[[], None]

    def check(self) -> None:
        self.raise_faults()


def public(kind: _Kind) -> _Kind:
    """Class decorator. A pickle then names the class as `cola_kernels.Name`, wherever its file moves."""
    kind.__module__ = "cola_kernels"
    return kind


def check_setting(name: str, value: float, max_slope: float = 1.0) -> float:
    """mu_max stays below 1 / max_slope, so that 1 - mu * slope cannot reach 0."""
    bound = {"readout_decay": 1, "rho_alpha": 1, "rho_mu": 1, "mu_max": 1 / max_slope}.get(name, math.inf)
    if not 0 <= value < bound:
        raise ValueError(f"{name} is {value}, expected at least 0 and less than {bound:g}")
    return float(value)


def defaults_for(update: str, normalized: Settings) -> Settings:
    """The plain update is the paper's, which has no decay. Its best lr differs from task to task."""
    return normalized._replace(lr=0.01, weight_decay=0.0) if update == "sgd" else normalized


def master_dtype(dtype: torch.dtype | None) -> torch.dtype:
    """Weights and statistics are never narrower than fp32, where one step's small update would be rounded away."""
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point:
        raise TypeError(f"dtype is {dtype}, expected a floating-point type")
    return dtype if dtype == torch.float64 else torch.float32


def keep_precision(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wraps the conversion behind .to() and .half() so that it stops at fp32."""

    def wrapped(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        if not tensor.is_floating_point() or converted.dtype == master_dtype(converted.dtype):
            return converted
        return tensor.to(converted.device, torch.float32)

    return wrapped


class Setting:
    """One field of `settings` as an attribute, checked when it is set. The layer also has `max_slope`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, layer: Any, owner: type | None = None) -> float:
        return self if layer is None else getattr(layer.settings, self.name)  # type: ignore[return-value]

    def __set__(self, layer: Any, value: float) -> None:
        layer.settings = layer.settings._replace(**{self.name: check_setting(self.name, value, layer.max_slope)})


class OnlineModule(torch.nn.Module):
    """A layer that updates its own weights. Its settings are attributes and may be changed between calls."""

    # The attributes that `configure` sets to objects of ours. A pickle holds `config()` in their place.
    derived: ClassVar[tuple[str, ...]] = ("settings",)
    max_slope = 1.0
    has_averager = False
    settings: Settings

    lr = Setting()
    weight_decay = Setting()
    readout_lr_ratio = Setting()
    readout_decay = Setting()
    rho_alpha = Setting()
    rho_mu = Setting()
    alpha_max = Setting()
    mu_max = Setting()

    def config(self) -> dict[str, Any]:
        """The constructor's arguments for a layer like this one, as JSON values."""
        raise NotImplementedError

    def configure(self, config: dict[str, Any]) -> None:
        """Sets the `derived` attributes from what `config` returned. It makes no tensors."""
        raise NotImplementedError

    def use_settings(self, defaults: Settings, given: dict[str, Any]) -> None:
        """A setting that is missing from `given`, or None, takes its default."""
        self.settings = defaults
        for name in Settings._fields:
            if given.get(name) is not None:
                setattr(self, name, given[name])

    def check_averaged(self) -> None:
        if not self.has_averager and in_data_parallel():
            raise RuntimeError(
                "DistributedDataParallel does not see this layer's updates in place, so the ranks would drift apart; "
                "make a ck.distributed.Averager of the layer, and call its step() after each batch"
            )

    def __getstate__(self) -> dict[str, Any]:
        plain = {name: value for name, value in super().__getstate__().items() if name not in self.derived}
        return plain | {"config": self.config()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state) if "config" in state else migrations.upgrade_pickle(self, state)
        config = state.pop("config")
        super().__setstate__(state)
        self.configure(config)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        migrations.upgrade_state_dict(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(keep_precision(fn), recurse)
