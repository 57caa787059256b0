"""The settings of a `Network`, their defaults for each engine, and the checks on them."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from cola_kernels.cpu.slp import Rule
from cola_kernels.slp.rule import FORMS, NO_SLP, SIGMAS, Strengths, check_range, check_strengths, radii
from cola_kernels.spec.checks import check_size, one_of

MOST_STEPS = 100_000
DEFAULTS: dict[str, dict[str, Any]] = {
    "spiking": {"steps": 20, "batch_size": 20, "lr": (0.4, 0.2)},
    "rate": {"steps": 20, "batch_size": 20, "lr": (0.3, 0.1)},
    "gradient": {"steps": 10, "batch_size": 50, "lr": 1.0, "label_smoothing": 0.1, "weight_decay": 3e-5},
}
# The engines that have each of the settings that not all of them have.
_ENGINES_WITH = {
    "stdp": ("spiking", "rate"),
    "leak": ("spiking", "gradient"),
    **dict.fromkeys(("synapse", "conductance", "refractory", "reset"), ("spiking",)),
    **dict.fromkeys(("next_strength", "label_smoothing"), ("gradient",)),
}


@dataclass(frozen=True)
class Options:
    """Make one with `Options.of`, which fills in the engine's defaults. docs/slp.md describes each setting."""

    sizes: tuple[int, ...]
    engine: str
    seed: int
    steps: int
    batch_size: int
    lr: tuple[float, ...]  # for each layer of weights, like `density`
    density: tuple[float, ...]
    layers: tuple[int, ...]  # those that get SLP
    adapt_lr: bool  # lower the learning rates if the first inputs are dense
    form: str | None = "share"
    strengths: Strengths = (0.1, 0.1, 0.0, 0.1)
    fraction: float = 0.2
    sigma: str = "max"
    weight_decay: float = 0.0
    stdp: str = "post"
    leak: float = 0.8
    synapse: float = 0.0
    conductance: float = 0.0
    refractory: int = 0
    reset: str = "subtract"
    next_strength: float = 0.1
    label_smoothing: float = 0.0

    @classmethod
    def of(cls, sizes: Any, engine: str, **given: Any) -> "Options":
        one_of("engine", engine, tuple(DEFAULTS))
        for name in given:
            one_of("an option", name, tuple(field.name for field in fields(cls)[2:]))
        sizes = tuple(check_size("a layer's size", size, 2**24) for size in sizes)
        if len(sizes) < 3 or (len(sizes) > 3 and engine != "gradient"):
            raise ValueError(
                f"sizes is {list(sizes)}, expected (inputs, hidden, classes); only the gradient engine takes more"
            )
        count = len(sizes) - 1
        given = {name: value for name, value in given.items() if value is not None or name == "form"}
        usual = {"density": 1.0, "layers": range(count), "adapt_lr": "lr" not in given, **DEFAULTS[engine]}
        if engine == "rate":  # its feedback loop grows with the hidden layer
            usual["lr"] = np.multiply(usual["lr"], min(1, 500 / sizes[1]))
        raw = cls(sizes, engine, **usual | given)

        for name, engines in _ENGINES_WITH.items():
            if engine not in engines and getattr(raw, name) != getattr(cls, name):
                raise ValueError(
                    f"the {engine} engine has no {name}, expected engine={' or '.join(map(repr, engines))}"
                )
        for name, choices in (
            ("form", FORMS),
            ("sigma", SIGMAS),
            ("stdp", ("post", "pre", "symmetric")),
            ("reset", ("subtract", "zero")),
        ):
            if getattr(raw, name) is not None:
                one_of(name, getattr(raw, name), choices)

        def for_each_layer(name: str, high: float) -> tuple[float, ...]:
            values = np.ravel(getattr(raw, name))
            if len(values) not in (1, count):
                raise ValueError(f"{name} has {len(values)} values, expected one, or {count}: one for each layer")
            return tuple(check_range(name, value, high=high) for value in np.broadcast_to(values, count))

        # Plain Python numbers, so that they can be saved.
        clean: dict[str, Any] = {
            "seed": check_size("seed", raw.seed, 2**63 - 1, 0),
            "steps": check_size("steps", raw.steps, MOST_STEPS),
            "batch_size": check_size("batch_size", raw.batch_size),
            "refractory": check_size("refractory", raw.refractory, least=0),
            "layers": tuple(check_size("an entry of layers", layer, count - 1, 0) for layer in raw.layers),
            "adapt_lr": bool(raw.adapt_lr),
            "strengths": check_strengths(raw.strengths),
            "lr": for_each_layer("lr", 1e6),
            "density": for_each_layer("density", 1),
        }
        for name in ("fraction", "next_strength"):
            clean[name] = check_range(name, getattr(raw, name))
        for name in ("weight_decay", "leak", "synapse", "label_smoothing"):
            clean[name] = check_range(name, getattr(raw, name), high=1)
        # With more, one step would carry the potential past where it rests.
        clean["conductance"] = check_range("conductance", raw.conductance, high=raw.leak / max(1 - raw.leak, 1e-6))
        return cls(**vars(raw) | clean)

    def rule(self, layer: int) -> Rule:
        if self.form is None or layer not in self.layers:
            return NO_SLP
        return Rule(self.form, self.strengths, radii(self.sizes[layer : layer + 2], self.fraction), self.sigma)
