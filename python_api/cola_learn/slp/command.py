"""cola-kernels train slp-mnist"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import cola_kernels as ck
from cola_kernels.slp import Network, preset
from cola_kernels.slp.rule import FORMS
from cola_kernels.spec.checks import one_of
from cola_learn.cli import common
from cola_learn.slp import figures as analyses
from cola_learn.slp.data import DATASETS, Data, load
from cola_learn.slp.runs import Run, accuracy

TASK = "slp-mnist"


def slp_mnist(
    data: common.Data = None,
    dataset: Annotated[str, Option(help=f"{', '.join(DATASETS)}.")] = "mnist",
    engine: Annotated[str, Option(help="spiking, rate or gradient.")] = "spiking",
    form: Annotated[str, Option(help="Of SLP: share, copy, gain or none.")] = "share",
    sides: Annotated[str, Option(help="pre, post, both or all.")] = "both",
    strength: Annotated[float, Option(help="How much of a change spreads.")] = 0.1,
    fraction: Annotated[float, Option(help="How much of an axon or a dendrite it reaches.")] = 0.2,
    hidden_size: Annotated[int, Option("--hidden-size", "--hidden", min=1, max=2**14)] = 500,
    num_layers: Annotated[
        int, Option("--num-layers", "--layers", min=1, max=64, help="Hidden layers; more than one needs gradient.")
    ] = 1,
    epochs: Annotated[int, Option(min=1)] = 10,
    batch_size: Annotated[int | None, Option(min=1, max=2**16)] = None,
    lr: Annotated[list[float] | None, Option(help="The first rate; give it once, or once for each layer.")] = None,
    steps: Annotated[int | None, Option(help="Time steps for each sample.")] = None,
    density: Annotated[float, Option(help="The share of synapses that exist.")] = 1.0,
    weight_decay: Annotated[float | None, Option()] = None,
    stdp: Annotated[str, Option(help="post (Eq. 9), pre (Eq. 8) or symmetric (Eq. 10).")] = "post",
    synapse: Annotated[float, Option(help="What a step leaves of the synaptic current.")] = 0.0,
    conductance: Annotated[float, Option(help="g_EI / g_L of Eq. 1.")] = 0.0,
    refractory: Annotated[int, Option(help="Steps of rest after a spike.")] = 0,
    reset: Annotated[str, Option(help="subtract or zero.")] = "subtract",
    shift: Annotated[int, Option(min=0, max=16, help="Move training images by up to this many pixels.")] = 0,
    seed: common.Seed = 0,
    validate: common.Validate = False,
    save: common.Save = None,
    figures: Annotated[
        Path | None, Option(help="Also train without SLP, and draw the paper's analyses of both in this folder.")
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Classify MNIST, N-MNIST or DVS-Gesture with a spiking network and self-lateral propagation."""
    options: dict[str, Any] = {"engine": engine, "seed": seed, "fraction": fraction, "density": density, "stdp": stdp}
    options |= {"batch_size": batch_size, "lr": lr or None, "steps": steps, "weight_decay": weight_decay}
    options |= {"synapse": synapse, "conductance": conductance, "refractory": refractory, "reset": reset}

    def train(loaded: Data, form: str) -> Run:
        sizes = [loaded.train.inputs.shape[1], *[hidden_size] * num_layers, loaded.classes]
        net = Network(sizes, form=None if form == "none" else form, strengths=preset(sides, strength), **options)
        with common.progress_bar(f"{TASK}, SLP {form}") as show:
            return Run(net, loaded).train(epochs, shift, show)

    with common.plain_errors():
        if one_of("form", form, (*FORMS, "none")) == "none" and figures:
            raise ValueError("--figures compares SLP with no SLP, expected --form share, copy or gain")
        if figures:
            analyses.prepare(figures)
        common.check_writable(save, figures and figures / "weights.png")
        run = train(load(dataset, data, validate), form)
        if save:
            ck.save(run.net, save, notes={"task": TASK, "dataset": dataset, "validate": validate})
        result = _scored(run.held_out[-1], validate) | _summary(run) | run.net.config()
        result |= {"dataset": dataset, "epochs": epochs, "shift": shift}
        lines = [
            common.score_line(result["split"], "accuracy", result["score"]),
            f"{int(run.net.seen):,} samples in {run.seconds:.2f} s; hidden rate {result['hidden_rate']:.3f}",
        ]
        if figures:
            without = train(run.data, "none")
            analyses.draw(run, without, figures)
            result["without_slp"] = other = _summary(without)
            lines.append(f"without SLP: {without.held_out[-1]:.2%}; hidden rate {other['hidden_rate']:.3f}")
    common.report(result, as_json, *lines)


def evaluate_saved(model: Path, notes: dict[str, Any], data: Path | None, validate: bool) -> dict[str, Any]:
    if validate and not notes.get("validate"):
        raise ValueError(f"{model} has learnt from the validation data; train it with --validate to hold that out")
    return _scored(accuracy(ck.load(model), load(notes.get("dataset", ""), data, validate).held_out), validate)


def _scored(score: float, validate: bool) -> dict[str, Any]:
    return {"task": TASK, "split": "validation" if validate else "test", "metric": "accuracy", "score": score}


def _summary(run: Run) -> dict[str, Any]:
    return {"scores": run.held_out, "seconds": run.seconds, **run.measures()}
