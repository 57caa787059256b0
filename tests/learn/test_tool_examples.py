import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_the_forecasts_beat_repeating_the_last_value():
    names = run("forecast")
    assert names["error"] < 0.25 * names["naive"]


def test_the_strokes_are_told_apart():
    assert run("classify_sequences")["accuracy"] > 0.9


def test_the_critical_net_learns_to_recall():
    assert run("criticality")["loss"] < 0.25
