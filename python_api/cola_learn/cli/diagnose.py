"""cola-kernels diagnose TASK"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from cola_learn import plots
from cola_learn.cli import common
from cola_learn.sweep import KINDS, sweep
from cola_learn.tasks import TASKS, Source
from cola_learn.tasks.recipe import choose

MOST_GAINS = 1000

# The fields of a Diagnosis that are shown: column heading, and axis label.
FIGURES = {
    "lyapunov": ("exponent", "Lyapunov exponent"),
    "ar1_r2": ("R^2", "AR(1) $R^2$ of the true signal"),
    "evr1": ("EVR_1", "EVR$_1$ of the true signal"),
    "effective_rank": ("rank", "effective rank of the true signal"),
    "cosine": ("cosine", "cosine with the true gradient"),
    "cosine_mu0": ("mu = 0", "the same cosine with mu = 0"),
    "mu_at_cap": ("at cap", "share of units with mu at its cap"),
}


def diagnose(
    task: Annotated[str, Argument(help=f"One of {', '.join(TASKS)}.")] = "adding",
    data: common.Data = None,
    gains: Annotated[str, Option(help="The gains to try, with commas between them.")] = "0.2,0.5,0.8,1,1.2,1.6,2.4",
    rank: Annotated[int, Option(min=1, help="Of the low-rank W_hh.")] = 1,
    hidden_size: Annotated[int | None, Option("--hidden-size", "--hidden", min=1, max=2**14)] = None,
    epochs: Annotated[float, Option(help="Passes over the data; may be a fraction.")] = 1,
    seed: common.Seed = 0,
    plot: Annotated[Path | None, Option(help="Draw the score and the figures against the gain in this file.")] = None,
    device: common.Device = "cpu",
    as_json: common.Json = False,
) -> None:
    """Sweep the gain, for i.i.d. and low-rank W_hh, and show the score and how well COLA's assumptions hold."""
    with common.plain_errors():
        if task not in TASKS:
            raise ValueError(f"there is no task {task!r}, expected one of {', '.join(TASKS)}")
        values = read_gains(gains)
        common.check_device(device)
        common.check_writable(None, plot, data)
        canvas = plots.new_figure(plot, 4, rows=2) if plot else None
        named: dict[str, Any] = {"rule": "cola", "epochs": epochs, "seed": seed}
        named |= {"hidden_size": hidden_size} if hidden_size else {}
        recipes = [recipe for recipe in TASKS[task].recipes if recipe.cell != "lru"]  # an LRU has no W_hh
        recipe = choose(recipes, named) if recipes else choose(TASKS[task].recipes, named | {"cell": "tanh"})
        problem = TASKS[task].load(Source(data, recipe, {}, frozenset([*named, "cell"])))
        with common.progress_bar(task) as show:
            rows = sweep(TASKS[task], problem, recipe, values, rank, device, show)
        metric = problem.test.metric
        if canvas:
            draw(canvas[0], canvas[1], rows, task, metric).savefig(plot)
    result = {"task": task, "split": "validation", "metric": metric, "rank": rank, "recipe": asdict(recipe)}
    lines = ["before training", *table(rows, "before"), "", "after training", *table(rows, "after", metric)]
    common.report(result | {"nets": rows}, as_json, *lines)


def read_gains(text: str) -> list[float]:
    try:
        gains = sorted({float(part) for part in text.split(",")})
    except ValueError:
        raise ValueError(f"--gains is {text!r}, expected numbers such as 0.5,1,1.5") from None
    if len(gains) > MOST_GAINS:
        raise ValueError(f"--gains has {len(gains)} values, expected at most {MOST_GAINS}")
    return gains


def table(rows: list[dict[str, Any]], when: str, metric: str = "") -> list[str]:
    lines = [["W_hh", "gain", *(heading for heading, _ in FIGURES.values()), metric]]
    for row in rows:
        figures = ("-" if row[when][name] is None else f"{row[when][name]:.3f}" for name in FIGURES)
        lines.append([row["kind"], f"{row['gain']:g}", *figures, f"{row['score']:.4g}" if metric else ""])
    return [" ".join(f"{cell:>8}" for cell in line).rstrip() for line in lines]


def draw(figure: Any, axes: Any, rows: list[dict[str, Any]], task: str, metric: str) -> Any:
    for number, kind in enumerate(KINDS):
        own = [row for row in rows if row["kind"] == kind]
        gains, style = [row["gain"] for row in own], {"color": f"C{number}", "marker": "."}
        axes[0].plot(gains, [row["score"] for row in own], **style)
        for panel, name in zip(axes[1:], FIGURES, strict=True):
            for when, line in (("before", ":"), ("after", "-")):
                panel.plot(gains, [row[when][name] for row in own], line, label=f"{kind}, {when} training", **style)
    for panel, label in zip(axes, [f"validation {metric}", *(label for _, label in FIGURES.values())], strict=True):
        panel.set(xlabel="gain at the start", ylabel=label)
    axes[0].set_yscale("log" if metric == "mse" else "linear")
    axes[1].legend()
    figure.suptitle(task)
    return figure
