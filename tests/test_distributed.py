"""Two real gloo processes on the loopback interface. Each runs this file, and the tests read what they left."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import cola_kernels as ck
from tests.support import LOOPBACK, snapshot


def inputs_of(rank, step):
    return torch.randn(6, 4, 3, generator=torch.Generator().manual_seed(10 * rank + step))


def dropin():
    torch.manual_seed(0)
    return ck.RNN(3, 8, 2, bidirectional=True, rule="bptt")


def dropin_under_ddp(rank):
    layer = dropin()
    model, optimiser = DistributedDataParallel(layer), torch.optim.SGD(layer.parameters(), 0.1)
    model(inputs_of(rank, 0))[0].square().mean().backward()
    exact = [weight.grad.clone() for weight in layer.parameters()]
    layer.rule = "cola"
    for step in range(3):
        optimiser.zero_grad()
        sum(model(inputs_of(rank, step) * scale)[0].square().mean() for scale in (1, 2)).backward()
        optimiser.step()
    with torch.no_grad():
        model(inputs_of(rank, 0))
    return {"exact": exact, "end": snapshot(layer)}


def stream_gradients(rank, wrap):
    """Of an LSTM and of a spiking layer, each over two chunks with traces."""
    torch.manual_seed(0)
    gradients = []
    for layer in ck.LSTM(3, 8), ck.Recurrent(3, 8, ck.cells.LIF(adaptive=True, threshold=0.2)):
        model, state, traces = wrap(layer), None, layer.initial_traces(4)
        for step in range(2):
            layer.zero_grad()
            outputs, state = model(inputs_of(rank, step), state, traces=traces)
            outputs.mean().backward()
        gradients += [weight.grad for weight in layer.parameters()]
    return gradients


def averaged(rank, net):
    start = snapshot(net)
    averager = ck.distributed.Averager(net, period=2)
    view = next(net.parameters())[0]
    seen = {"own start": start, "start": snapshot(net), "before": [], "after": [], "did": []}
    for step in range(4):
        net.learn(inputs_of(rank, step), inputs_of(rank, step + 1))
        seen["before"].append(snapshot(net))
        product = (view * torch.ones_like(view, requires_grad=True)).sum()
        seen["did"].append(averager.step())
        seen["after"].append(snapshot(net))
    return seen | {"view": view.clone(), "version check": error_of(product.backward)}


class Encoded(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.net = nn.Linear(3, 3), ck.OnlineRNN(3, 8, 3, loss="mse")

    def forward(self, inputs):
        return self.net.learn(self.encoder(inputs), inputs).loss


def online_under_ddp(rank):
    module = Encoded()
    refusal = error_of(lambda: DistributedDataParallel(Encoded())(inputs_of(rank, 0)))
    model, optimiser = DistributedDataParallel(module), torch.optim.SGD(module.encoder.parameters(), 0.1)
    averager = ck.distributed.Averager(module.net)
    for step in range(3):
        optimiser.zero_grad()
        model(inputs_of(rank, step)).backward()
        optimiser.step()
        averager.step()
    return {"refusal": refusal, "end": snapshot(module)}


def error_of(call):
    try:
        call()
    except (RuntimeError, ValueError) as error:
        return str(error)
    return ""


def work(rank, folder):
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    results = {"dropin": dropin_under_ddp(rank), "streams": stream_gradients(rank, DistributedDataParallel)}
    torch.manual_seed(rank)
    results["net"] = averaged(rank, ck.OnlineRNN(3, 8, 3, loss="mse", num_layers=2))
    results["ensemble"] = averaged(rank, ck.Ensemble(ck.OnlineRNN(3, 8, 3, loss="mse", cell="radlif") for _ in "ab"))
    results["egru"] = averaged(rank, ck.EGRU(3, 8, 3, loss="mse"))
    results["online"] = online_under_ddp(rank)
    results["mismatch"] = error_of(lambda: ck.distributed.Averager(ck.OnlineRNN(3, 8 + rank, 3)))
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("ranks"), Path(__file__).parents[1]
    command = [sys.executable, "-m", "tests.test_distributed", folder]
    processes = [subprocess.Popen([*command, str(rank)], cwd=root, env=os.environ | LOOPBACK) for rank in range(2)]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_ddp_gives_the_dropin_the_gradient_of_both_ranks_data(ranks):
    layer = dropin().to_torch()
    layer(torch.cat([inputs_of(rank, 0) for rank in range(2)], dim=1))[0].square().mean().backward()
    for results in ranks:
        torch.testing.assert_close(results["dropin"]["exact"], [weight.grad for weight in layer.parameters()])


def test_ddp_averages_the_gradients_of_streams_with_traces(ranks):
    alone = [stream_gradients(rank, lambda layer: layer) for rank in range(2)]
    for results in ranks:
        torch.testing.assert_close(results["streams"], [(a + b) / 2 for a, b in zip(*alone, strict=True)])


def test_ddp_keeps_the_dropins_weights_and_statistics_the_same(ranks):
    first, second = (results["dropin"]["end"] for results in ranks)
    assert_same(first, second)
    assert first["stats"].all() and not first["weight_hh_l0"].equal(dropin().weight_hh_l0)


@pytest.mark.parametrize("kind", ["net", "ensemble", "egru"])
def test_ranks_start_from_the_first_and_meet_at_their_mean(ranks, kind):
    first, second = (results[kind] for results in ranks)
    assert_same([first["start"], second["start"]], [first["own start"]] * 2)
    assert first["did"] == [False, True, False, True]
    for step, did in enumerate(first["did"]):
        one, other = first["before"][step], second["before"][step]
        assert all(not one[name].equal(other[name]) for name in one if not name.endswith(("neurons", "threshold")))
        mean = {name: (one[name] + other[name]) / 2 for name in one}
        assert_same([first["after"][step], second["after"][step]], [mean, mean] if did else [one, other])


def test_the_average_is_written_in_place(ranks):
    seen = ranks[1]["net"]
    assert_same(seen["view"], seen["after"][-1]["weight_l0"][0])
    assert "modified by an inplace operation" in seen["version check"]


def test_an_online_layer_inside_ddp_needs_an_averager(ranks):
    first, second = (results["online"] for results in ranks)
    assert "ck.distributed.Averager" in first["refusal"]
    assert_same(first["end"], second["end"])


def test_ranks_with_different_nets_are_told_so(ranks):
    assert all("rank 1's module has the tensors" in results["mismatch"] for results in ranks)


def test_a_missing_process_group_is_named():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ck.distributed.Averager(ck.OnlineRNN(3, 8, 3))


if __name__ == "__main__":
    work(int(sys.argv[2]), Path(sys.argv[1]))
