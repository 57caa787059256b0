"""Swaps the nn.RNN layers of an existing model."""

from typing import Any

import torch

from cola_kernels.nn.rnn import RNN, stock_arguments


def convert(model: torch.nn.Module, **options: Any) -> torch.nn.Module:
    """Replaces each nn.RNN in `model` with an `RNN`, and returns the model, or the new layer if it was one itself.

    `options` are RNN's own, such as `rule`. The new layers hold the old ones' Parameters and hooks, so an optimiser
    that exists already goes on working.
    """
    found = {name: old for name, old in model.named_modules(remove_duplicate=False) if isinstance(old, torch.nn.RNN)}
    if not found and not any(isinstance(module, RNN) for module in model.modules()):
        raise ValueError(f"the {type(model).__name__} holds no nn.RNN; nn.LSTM, nn.GRU and nn.RNNCell do not convert")
    for name, old in found.items():
        if type(old) is not torch.nn.RNN:
            raise TypeError(
                f"{name or 'the model'} is a {type(old).__name__}, whose additions to nn.RNN would be lost; "
                "derive it from ck.RNN, or convert before adding a parametrisation. Nothing was changed"
            )
    new = {old: _successor(old, options) for old in found.values()}
    for name, old in found.items():
        if name:
            model.set_submodule(name, new[old])
    return new[found[""]] if "" in found else model


def _successor(old: torch.nn.RNN, options: dict[str, Any]) -> RNN:
    new = RNN(**stock_arguments(old), device="meta", **options)
    for name, value in vars(old).items():
        vars(new)[name] = value.copy() if isinstance(value, dict | list | set) else value
    new.register_buffer("stats", new.fresh_stats(old.all_weights[0][0]))
    return new
