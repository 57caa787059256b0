"""Swaps the stock recurrent layers of an existing model."""

from typing import Any

import torch

from cola_kernels.nn.rnn import GRU, LSTM, RNN, DropIn, stock_arguments

_SUCCESSORS = {kind.stock: kind for kind in (RNN, GRU, LSTM)}


def convert(model: torch.nn.Module, **options: Any) -> torch.nn.Module:
    """Replaces each nn.RNN, nn.GRU and nn.LSTM in `model`. Returns the model, or the new layer if it was one itself.

    `options` are `RNN`'s own, such as `rule`; the other two always have the exact gradient, and take `backend` alone.
    The new layers hold the old ones' Parameters and hooks, so an optimiser that exists already goes on working.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    found = {name: old for name, old in modules.items() if isinstance(old, tuple(_SUCCESSORS))}
    if not found and not any(isinstance(module, DropIn) for module in modules.values()):
        raise ValueError(
            f"the {type(model).__name__} holds no nn.RNN, nn.GRU or nn.LSTM; cells such as nn.LSTMCell do not convert"
        )
    for name, old in found.items():
        _check_converts(name or "the model", old)

    # Where no layer takes RNN's options, the others get them all, and refuse those that they would ignore.
    has_rnn = any(isinstance(module, torch.nn.RNN | RNN) for module in modules.values())
    shared = {name: value for name, value in options.items() if name == "backend" or not has_rnn}
    new = {old: _successor(old, options if type(old) is torch.nn.RNN else shared) for old in found.values()}
    for name, old in found.items():
        if name:
            model.set_submodule(name, new[old])
    return new[found[""]] if "" in found else model


def _check_converts(name: str, old: Any) -> None:
    if type(old) not in _SUCCESSORS:
        stock = next(kind.__name__ for kind in _SUCCESSORS if isinstance(old, kind))
        raise TypeError(
            f"{name} is a {type(old).__name__}, whose additions to nn.{stock} would be lost; "
            f"derive it from ck.{stock}, or convert before adding a parametrisation. Nothing was changed"
        )
    if old.proj_size:
        raise ValueError(
            f"{name} has proj_size = {old.proj_size}, which ck.LSTM lacks; "
            "convert the model's other parts one by one. Nothing was changed"
        )


def _successor(old: Any, options: dict[str, Any]) -> DropIn:
    new = _SUCCESSORS[type(old)](**stock_arguments(old), device="meta", **options)
    for name, value in vars(old).items():
        vars(new)[name] = value.copy() if isinstance(value, dict | list | set) else value
    if new.has_cola:
        new.register_buffer("stats", new.fresh_stats(old.all_weights[0][0]))
    return new
