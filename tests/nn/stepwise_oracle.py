"""Runs the NumPy references of EGRU and ConvRNN over a call, from a copy of a layer's tensors."""

from dataclasses import astuple

import numpy as np

import cola_kernels as ck
from cola_kernels.reference import LoopGain, Norms, conv_rnn, egru
from cola_kernels.reference.readout import Readout


def build(net):
    saved = {name: tensor.double().numpy(force=True).copy() for name, tensor in net.state_dict().items()}
    (mass, error, post), K = saved["readout_norms"], net.output_size
    norms = Norms(mass, error / K, post, saved["norms"][1:2], saved["norms"][None, 2:])
    readout = Readout(saved["readout"], norms, net.settings, net.loss != "mse", net.update == "normalized")
    gain = LoopGain(*saved["stats"])
    if isinstance(net, ck.EGRU):
        return egru.EGRU(*np.split(saved["weight"].T, [net.hidden_size], axis=1), saved["threshold"], gain, readout)
    layers = [
        conv_rnn.Convolution(saved[f"encoder.{i}.weight"].transpose(0, 2, 3, 1), saved[f"encoder.{i}.bias"], 2)
        for i in range(0, len(net.encoder), 2)
    ]
    encoder_norms = np.split(saved["encoder_norms"], np.cumsum([2 + len(layer.b) for layer in layers]))
    inputs = conv_rnn.Convolution(saved["input_weight"], saved["bias"])
    recurrent = conv_rnn.Convolution(saved["weight"], 0 * inputs.b)
    return conv_rnn.ConvRNN(layers, encoder_norms, inputs, recurrent, gain, readout, net.encoder_lr_ratio)


def learnt(oracle):
    """What learning changes, laid out as in the layer's state_dict."""
    norms, K = oracle.readout.norms, len(oracle.readout.W)
    arrays = {
        "readout": oracle.readout.W,
        "stats": np.array(astuple(oracle.gain)),
        "norms": np.hstack([norms.mass, norms.pre, norms.signal[0]]),
        "readout_norms": np.array([norms.mass, K * norms.error, norms.readout]),
    }
    if isinstance(oracle, egru.EGRU):
        return arrays | {"weight": np.hstack([oracle.V, oracle.W]).T}
    for i, layer in enumerate(oracle.encoder):
        arrays |= {f"encoder.{2 * i}.weight": layer.K.transpose(0, 3, 1, 2), f"encoder.{2 * i}.bias": layer.b}
    arrays |= {"weight": oracle.recurrent.K, "input_weight": oracle.input.K, "bias": oracle.input.b}
    return arrays | {"encoder_norms": np.hstack(oracle.encoder_norms)}


def run(net, state, inputs, targets, lengths=None, resets=None, step_weights=None, lr=None):
    """Returns the outputs, the loss, the state and what was learnt."""
    oracle, convolutional, still = build(net), isinstance(net, ck.ConvRNN), inputs.ndim == 4
    state = np.moveaxis(state.double().numpy(force=True), -2, 1).copy()
    if convolutional:
        inputs = np.moveaxis(inputs, -3, -1)
    inputs = np.broadcast_to(inputs, (net.steps, *inputs.shape)) if still else inputs
    (T, B), K = inputs.shape[:2], net.output_size
    targets = np.broadcast_to(targets, (T, B, K) if net.loss == "mse" else (T, B))
    lengths = np.full(B, T) if lengths is None else lengths
    outputs, loss, weight = np.zeros((T, B, K)), 0.0, 0.0
    for t in range(T):
        live = t < lengths
        if resets is not None:
            state[:, live & resets[t]] = 0
        w = live * (1.0 if step_weights is None else step_weights[t].astype(float))
        new, score = oracle.learn(state, inputs[t].astype(float), targets[t], w, net.lr if lr is None else float(lr[t]))
        state[:, live], outputs[t, live] = new[:, live], score.outputs[live]
        loss, weight = loss + score.w @ score.loss, weight + score.w.sum()
        if convolutional and (not still or t == T - 1):
            oracle.update_input_layers(inputs[t].astype(float))
    return outputs, loss / (weight or 1), np.moveaxis(state, 1, -2), learnt(oracle)
