"""What users saved with a release opens in every later one. Run as a module, this adds the current format's files.

Each model is there as a checkpoint and as a pickle. `answers.json` holds what it answered when it was saved.
"""

import json
import pickle
import pickletools
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.utils._pytree import tree_leaves

import cola_kernels as ck
from tests.support import assert_close

FOLDER = Path(__file__).with_name("checkpoints")
KINDS = {
    "online-tanh": lambda: ck.OnlineRNN(3, 5, 2),
    "online-radlif": lambda: ck.OnlineRNN(3, 5, 2, cell="radlif", num_layers=2),
    "online-sgd": lambda: ck.OnlineRNN(3, 5, 2, cell="rlif", update="sgd"),
    "online-eprop": lambda: ck.OnlineRNN(3, [4, 3], 2, cell=[ck.cells.LRU(9), "lstm"], rule="eprop"),
    "ensemble": lambda: ck.Ensemble(ck.OnlineRNN(3, 4, 2, lr=lr) for lr in (0.01, 0.05)),
    "rnn": lambda: ck.RNN(3, 4, 2, bidirectional=True),
    "gru": lambda: ck.GRU(3, 4),
    "lstm": lambda: ck.LSTM(3, 4),
    "recurrent": lambda: ck.Recurrent(3, 8, cell=ck.cells.LIF(adaptive=True, threshold=0.5)),
    "egru": lambda: ck.EGRU(3, 5, 2),
    "egru-sgd": lambda: ck.EGRU(3, 5, 2, update="sgd"),
    "conv": lambda: ck.ConvRNN(3, 3, 2, encoder=(2,)),
    "slp-spiking": lambda: ck.slp.Network((3, 8, 2), density=0.8),
    "slp-rate": lambda: ck.slp.Network((3, 8, 2), engine="rate"),
    "slp-gradient": lambda: ck.slp.Network((3, 8, 6, 2), engine="gradient"),
}
# These now learn by a better rule than the one they were saved with.
RULE_CHANGED = {"format-1": {"online-tanh", "online-radlif", "ensemble", "egru", "conv"}}

X = torch.arange(12 * 4 * 3.0, dtype=torch.float64).view(12, 4, 3).sin().abs()
Y = torch.tensor([0, 1, 1, 0])


def inputs_for(net):
    if isinstance(net, ck.slp.Network):
        return X.flatten(0, 1)
    return X.view(4, 3, 4, 3) if isinstance(net, ck.ConvRNN) else X


def answer(net):
    """So small a spiking net may stay silent, so this takes in the state, or what the net holds."""
    parts = tree_leaves(net(inputs_for(net)))
    if isinstance(net, ck.slp.Network):
        parts += [tensor for _, tensor in sorted(net.state_dict().items())]
    return torch.cat([part.detach().double().flatten() for part in parts])


def teach(net):
    if hasattr(net, "learn"):
        net.learn(inputs_for(net), Y.repeat(12) if isinstance(net, ck.slp.Network) else Y)
    else:
        net.zero_grad()
        net(X)[0].square().mean().backward()
        torch.optim.SGD(net.parameters(), lr=0.5).step()


def answers(net):
    """Before and after one more lesson."""
    before = answer(net)
    teach(net)
    return before, answer(net)


def from_state_dict(path):
    net = ck.load(path)
    for tensor in net.state_dict().values():
        tensor.zero_()
    holder = torch.nn.ModuleDict({"net": net})
    holder.load_state_dict({f"net.{name}": tensor for name, tensor in safetensors.torch.load_file(path).items()})
    return net


def from_pickle(path):
    return pickle.loads(path.with_suffix(".pickle").read_bytes())


SAVED = [
    (folder / f"{name}.safetensors", expected)
    for folder in sorted(FOLDER.iterdir())
    if (folder / "answers.json").exists()
    for name, expected in json.loads((folder / "answers.json").read_text()).items()
]


@pytest.mark.parametrize("read", [ck.load, from_state_dict, from_pickle])
@pytest.mark.parametrize(("path", "expected"), SAVED, ids=[f"{path.parent.name}-{path.stem}" for path, _ in SAVED])
def test_it_gives_its_old_outputs_and_goes_on_learning(read, path, expected):
    before, after = answers(read(path))
    old_before, old_after = (torch.tensor(values, dtype=torch.float64) for values in expected)
    assert_close(before, old_before, 1e-12)
    if path.stem in RULE_CHANGED.get(path.parent.name, ()):
        assert not torch.equal(before, after) or torch.equal(old_before, old_after)
        assert_close(after, answers(ck.load(path))[1], 1e-12)
    else:
        assert_close(after, old_after, 1e-9)


def test_the_statistics_of_a_format_1_egru_keep_their_meaning():
    old = safetensors.torch.load_file(FOLDER / "format-1" / "egru.safetensors")
    net = ck.load(FOLDER / "format-1" / "egru.safetensors")
    mass, error, post = old["readout_norms"].tolist()
    assert net.norms.tolist() == [mass, error / 2, post, 0, 0, old["norms"][1]]
    assert torch.equal(net.stats[0].flatten(), torch.cat([old["stats"].flatten(), old["norms"][2:]]))


def test_a_format_1_egrus_state_has_no_axis_of_layers():
    net = ck.EGRU(3, 5, 2)
    state = net.learn(X, Y).state
    torch.testing.assert_close(net(X, state[0]), net(X, state))
    assert net.state_parts(state[0])["c"].shape == (4, 5)


@pytest.mark.parametrize("name", KINDS)
def test_a_pickle_names_public_classes_alone(name):
    opcodes = pickletools.genops(pickle.dumps(KINDS[name](), protocol=2))
    named = {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL" and "cola" in argument}
    assert {each.split()[0] for each in named} <= {"cola_kernels", "cola_kernels.slp"}


def fitted_estimators():
    from cola_learn import Forecaster, SequenceClassifier, SequenceRegressor

    series = X.transpose(0, 1).numpy()
    return {
        "classifier": SequenceClassifier(random_state=0).fit(series, Y.numpy()),
        "regressor": SequenceRegressor(cell="gru", hidden_size=4, epochs=3, random_state=0).fit(
            series, series[:, 0, 0]
        ),
        "forecaster": Forecaster(hidden_size=8, lags=4, random_state=0).fit(X.flatten().numpy()),
    }


def estimate(estimator):
    if hasattr(estimator, "predict_interval"):
        return estimator.predict(5)
    return getattr(estimator, "predict_proba", estimator.predict)(X.transpose(0, 1).numpy() ** 2)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/estimators/*")), ids=lambda path: path.stem)
def test_an_estimator_gives_its_old_outputs(path):
    pytest.importorskip("sklearn")
    assert_close(estimate(ck.load(path)), ck.checkpoint.read_notes(path)["estimate"], 1e-4)


def test_every_kind_of_model_has_a_file_in_the_current_format():
    folder = FOLDER / f"format-{ck.checkpoint.FORMAT}"
    kinds = {type(ck.load(path)) for path in folder.glob("*.safetensors")}
    assert kinds >= {kind for kind in ck.checkpoint._kinds.values() if kind.__module__.startswith("cola_kernels")}


def add_files(folder, kinds):
    folder.mkdir(parents=True, exist_ok=True)
    index = folder / "answers.json"
    known = json.loads(index.read_text()) if index.exists() else {}
    for name in sorted(kinds.keys() - known.keys()):
        path = folder / f"{name}.safetensors"
        if not path.exists():
            torch.manual_seed(0)
            net = kinds[name]().double()
            teach(net)
            ck.save(net, path)
        path.with_suffix(".pickle").write_bytes(pickle.dumps(ck.load(path)))
        known[name] = [values.tolist() for values in answers(ck.load(path))]
    index.write_text(json.dumps(known) + "\n")


if __name__ == "__main__":
    current = FOLDER / f"format-{ck.checkpoint.FORMAT}"
    add_files(current, KINDS)
    (current / "estimators").mkdir(exist_ok=True)
    for name, estimator in fitted_estimators().items():
        if not (path := current / "estimators" / f"{name}.safetensors").exists():
            ck.save(estimator, path, notes={"estimate": estimate(estimator)})
