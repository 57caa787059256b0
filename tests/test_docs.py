"""The examples, and the code and links of the README and the manual."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.support import data_folder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "bench" / "README.md"]
# What each example must reach, from the names that it leaves behind.
EXAMPLES = {
    # In these two the targets have a variance of 1 or 2.
    "own_cell": lambda names: names["loss"] < 0.03,
    "encoder": lambda names: names["result"].loss < 0.03,
    "forecast": lambda names: names["error"] < 0.25 * names["naive"],
    "classify_sequences": lambda names: names["accuracy"] > 0.9,
    "long_delay": lambda names: min(names["accuracy"].values()) > 0.97,
    "criticality": lambda names: names["loss"] < 0.25,
    "spiking": lambda names: min(names["accuracy"].values()) > 0.9,
    "deep_spiking": lambda names: names["accuracy"] > 0.9,
    "t_maze": lambda names: names["solved"] > 0.95,
    # SLP-post only depresses.
    "slp_optimizer": lambda names: (
        min(names["accuracy"].values()) > 0.9 and names["weights"]["SLP"] < names["weights"]["no SLP"]
    ),
}


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_learns(name):
    assert EXAMPLES[name](run_example(name))


@pytest.mark.full
def test_the_drop_in_example_learns_digits(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["drop_in.py", str(data_folder("mnist"))])
    run_example("drop_in")
    assert [float(score) > 89 for score in re.findall(r"([\d.]+)%", capsys.readouterr().out)] == [True] * 3


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/online-rnn.md", "docs/rnn.md", "docs/cells.md", "docs/conv-rnn.md", "docs/forecaster.md"],
)
def test_the_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
