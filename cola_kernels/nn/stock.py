"""Copies weights between an OnlineRNN and torch's stock modules."""

from typing import Any

import torch

from cola_kernels.cells import GRU, LSTM, Cell, Tanh

_CELLS: dict[str, Cell] = {"RNN_TANH": Tanh(), "GRU": GRU(), "LSTM": LSTM()}
_MODULES: dict[str, Any] = {"tanh": torch.nn.RNN, "gru": torch.nn.GRU, "lstm": torch.nn.LSTM}


@torch.no_grad()
def from_torch(kind: Any, rnn: torch.nn.RNNBase, readout: torch.nn.Linear, options: dict[str, Any]) -> Any:
    if not isinstance(rnn, torch.nn.RNNBase) or not isinstance(readout, torch.nn.Linear):
        raise TypeError(f"got {type(rnn).__name__} and {type(readout).__name__}, expected nn.RNN and nn.Linear")
    cell = _CELLS.get(rnn.mode)
    if cell is None or rnn.bidirectional or rnn.proj_size or options.get("cell", cell) not in (cell, cell.kernel):
        raise ValueError("only a one-way tanh nn.RNN, nn.GRU or nn.LSTM converts to an OnlineRNN; see ck.convert")
    if readout.in_features != rnn.hidden_size:
        raise ValueError(f"the readout takes {readout.in_features} features, expected {rnn.hidden_size}")
    like = readout.weight
    options = {"cell": cell, "batch_first": rnn.batch_first, "device": like.device, "dtype": like.dtype, **options}
    with torch.random.fork_rng(devices=[]):
        net = kind(rnn.input_size, rnn.hidden_size, readout.out_features, num_layers=rnn.num_layers, **options)
    if net.design.outputs != readout.out_features:
        raise ValueError(f"loss={net.loss!r} has several outputs per target, so a stock readout does not convert")
    for layer, (w_ih, w_hh, *biases) in enumerate(rnn.all_weights):
        hh, xh, bias = net.weights(layer)
        hh.copy_(w_hh)
        xh.copy_(w_ih)
        bias.zero_()
        if biases:
            b_ih, b_hh = (part.to(bias, copy=True) for part in biases)
            if cell.separate_sums:  # the last gate's recurrent bias is the cell's constant
                net.neurons[layer, 0] = b_hh[-rnn.hidden_size :]
                b_hh[-rnn.hidden_size :] = 0
            bias += b_ih + b_hh
    net.readout[:, :-1] = readout.weight
    net.readout[:, -1] = 0 if readout.bias is None else readout.bias
    return net


@torch.no_grad()
def to_torch(net: Any) -> tuple[torch.nn.RNNBase, torch.nn.Linear]:
    first, H = net.design.layers[0], net.design.width
    alike = all(layer.cell.kernel == first.cell.kernel and layer.recurrent_rows == H for layer in net.design.layers)
    if first.cell.kernel not in _MODULES or not alike or net.readout_decay:
        raise ValueError(
            'only cell="tanh", "gru" or "lstm", in layers of one size and with readout_decay=0, has an equal among the '
            "stock modules"
        )
    blank: dict[str, Any] = {"device": "meta", "dtype": net.stats.dtype}
    rnn = _MODULES[first.cell.kernel](net.input_size, H, net.num_layers, batch_first=net.batch_first, **blank)
    readout = torch.nn.Linear(H, net.design.outputs, **blank)
    rnn, readout = rnn.to_empty(device=net.stats.device), readout.to_empty(device=net.stats.device)
    for layer, (w_ih, w_hh, b_ih, b_hh) in enumerate(rnn.all_weights):
        for theirs, ours in zip((w_hh, w_ih, b_ih), net.weights(layer), strict=True):
            theirs.copy_(ours)
        b_hh.zero_()
        if first.cell.separate_sums:
            b_hh[-H:] = net.neurons[layer, 0]
    readout.weight.copy_(net.readout[:, :-1])
    readout.bias.copy_(net.readout[:, -1])
    return rnn, readout
