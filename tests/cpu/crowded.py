"""Runs each kernel with two threads on one core, and prints the second thread's share of the processor time."""

import json
import os
import time

import torch

import cola_kernels as ck

SECONDS = 0.3


def online_rnn():
    net = ck.OnlineRNN(8, 128, 5, num_layers=2)
    x, y = torch.randn(300, 16, 8), torch.randint(5, (300, 16))
    return lambda: net.learn(x, y).outputs


def rnn():
    net, x = ck.RNN(8, 512), torch.randn(1000, 2, 8)
    return torch.no_grad()(lambda: net(x)[0])


def conv_rnn():
    net = ck.ConvRNN(2, 16, 5)
    x, y = torch.randn(30, 8, 2, 32, 32), torch.randint(5, (8,))
    return lambda: net.learn(x, y).outputs


def slp():
    net = ck.slp.Network((100, 256, 5))
    x, y = torch.rand(1000, 100), torch.randint(5, (1000,))
    return lambda: net.learn(x, y)


def run(build):
    """Returns the results of as many calls as fit the time, and the share of it that other threads took."""
    torch.manual_seed(0)
    call, results = build(), []
    start, own_start = time.process_time(), time.thread_time()
    while time.process_time() - start < SECONDS:
        results.append(call())
    return results, 1 - (time.thread_time() - own_start) / (time.process_time() - start)


torch.set_num_threads(2)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # threads that start from now on inherit it
report = {}
for name, build in {"OnlineRNN": online_rnn, "RNN": rnn, "ConvRNN": conv_rnn, "SLP": slp}.items():
    results, share = run(build)
    with ck.cpu.forced(threads=2):
        expected, share_if_forced = run(build)
    same_bits = all(map(torch.equal, results, expected))
    report[name] = {"share": share, "share_if_forced": share_if_forced, "same_bits": same_bits}
print(json.dumps(report))
