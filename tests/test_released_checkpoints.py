"""What users saved with a release opens in every later one. Run as a module, this adds the current format's files."""

from pathlib import Path

import pytest
import torch

import cola_kernels as ck
from tests.support import assert_close

FOLDER = Path(__file__).with_name("checkpoints")
KINDS = {
    "online-tanh": lambda: ck.OnlineRNN(3, 5, 2),
    "online-radlif": lambda: ck.OnlineRNN(3, 5, 2, cell="radlif", num_layers=2),
    "ensemble": lambda: ck.Ensemble(ck.OnlineRNN(3, 4, 2, lr=lr) for lr in (0.01, 0.05)),
    "rnn": lambda: ck.RNN(3, 4, 2, bidirectional=True),
    "egru": lambda: ck.EGRU(3, 5, 2),
    "conv": lambda: ck.ConvRNN(3, 3, 2, encoder=(2,)),
    "slp-spiking": lambda: ck.slp.Network((3, 8, 2), density=0.8),
    "slp-rate": lambda: ck.slp.Network((3, 8, 2), engine="rate"),
    "slp-gradient": lambda: ck.slp.Network((3, 8, 6, 2), engine="gradient"),
}


def lesson(net):
    """Learns from fixed data, and returns all that the net then holds as one vector."""
    x, y = torch.arange(12 * 4 * 3.0, dtype=torch.float64).view(12, 4, 3).sin().abs(), torch.tensor([0, 1, 1, 0])
    if isinstance(net, ck.RNN):
        net.zero_grad()
        net(x)[0].square().mean().backward()
        torch.optim.SGD(net.parameters(), lr=0.5).step()
    elif isinstance(net, ck.slp.Network):
        net.learn(x.flatten(0, 1), y.repeat(12))
    else:
        net.learn(x.view(4, 3, 4, 3) if isinstance(net, ck.ConvRNN) else x, y)
    return contents(net)


def contents(net):
    return torch.cat([tensor.double().flatten() for _, tensor in sorted(net.state_dict().items())])


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.safetensors")), ids=lambda p: f"{p.parent.name}-{p.stem}")
def test_it_loads_and_goes_on_learning_as_it_did_when_it_was_saved(path):
    net = ck.load(path)
    before, expected = contents(net), torch.tensor(ck.checkpoint.read_notes(path)["change"], dtype=torch.float64)
    assert expected.any()
    assert_close(lesson(net) - before, expected, 1e-8)


def test_every_kind_of_model_has_a_file_in_the_current_format():
    kinds = {type(ck.load(path)).__name__ for path in (FOLDER / f"format-{ck.checkpoint.FORMAT}").iterdir()}
    assert kinds == set(ck.checkpoint._kinds)


if __name__ == "__main__":
    for name, make in KINDS.items():
        path = FOLDER / f"format-{ck.checkpoint.FORMAT}" / f"{name}.safetensors"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.manual_seed(0)
            net = make().double()
            before = lesson(net)
            ck.save(net, path)
            saved = ck.load(path)
            ck.save(saved, path, notes={"change": (lesson(net) - before).tolist()})
