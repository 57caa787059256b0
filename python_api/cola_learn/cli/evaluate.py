"""cola-kernels evaluate MODEL"""

from pathlib import Path
from typing import Annotated, Any

import typer

import cola_kernels as ck
from cola_kernels.checkpoint import read_notes
from cola_kernels.ops.backends import BACKENDS
from cola_kernels.spec.checks import one_of
from cola_learn.cli import common
from cola_learn.slp import command as slp
from cola_learn.tasks import TASKS, Problem, Recipe, Source


def evaluate(
    model: Annotated[Path, typer.Argument(help="A file written by train --save.")],
    data: common.Data = None,
    validate: common.Validate = False,
    device: common.Device = "cpu",
    backend: common.Backend = "auto",
    as_json: common.Json = False,
) -> None:
    """Score a saved model on its task, with learning off."""
    with common.plain_errors():
        common.check_device(device)
        notes = read_notes(model)
        if notes.get("task") == slp.TASK:
            result = slp.evaluate_saved(model, notes, data, validate)
        else:
            result = _score(model, notes, data, validate, device, backend)
    common.report(result, as_json, common.score_line(result["split"], result["metric"], result["score"]))


def _score(
    model: Path, notes: dict[str, Any], data: Path | None, validate: bool, device: str, backend: str
) -> dict[str, Any]:
    if not {"task", "recipe", "data"} <= notes.keys() or (task := TASKS.get(notes["task"])) is None:
        raise ValueError(f"{model} does not name its task, expected a model from train {'|'.join(TASKS)}")
    net = ck.load(model, device=device)
    net.backend = one_of("backend", backend, BACKENDS)
    problem = task.load(Source(data, Recipe(**notes["recipe"]), notes["data"]))
    _check_fits(problem, net, f"{data or task.name} does not suit {model}")
    rest, held_out = problem.parts(validate)
    if rest is not problem.train and not notes.get("validate"):
        raise ValueError(f"{model} has learnt from the validation data; train it with --validate to hold that out")
    return common.scored(task.name, held_out.to(device), net, validate)


def _check_fits(problem: Problem, net: Any, complaint: str) -> None:
    """Data with fewer classes than the model has is fine."""
    inputs, outputs = problem.layer.get("input_size"), problem.layer.get("output_size")
    loss = problem.layer.get("loss", "cross_entropy")
    if loss != getattr(net, "loss", loss):
        found, expected = ("values", "classes") if loss == "mse" else ("classes", "values")
        raise ValueError(f"{complaint}: its targets are {found}, and the model has learnt {expected}")
    if inputs and inputs != getattr(net, "input_size", inputs):
        raise ValueError(f"{complaint}: it has {inputs} inputs to a step, expected {net.input_size}")
    known = getattr(net, "output_size", outputs)
    if outputs and (outputs != known if loss == "mse" else outputs > known):
        raise ValueError(f"{complaint}: it has {outputs} {'targets' if loss == 'mse' else 'classes'}, expected {known}")
