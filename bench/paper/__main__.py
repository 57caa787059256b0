"""Rebuilds docs/results.md's tables and plots. Stop it at any time: it goes on from its last measurement."""

import argparse
import re
import shutil
from pathlib import Path

import torch

from bench.harness import RESULTS, environment
from bench.paper import figures, race, tables
from bench.paper.lab import KINDS, PATHS, Lab

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "results.md"
SECTIONS = {
    "race": race.table,
    "defaults": tables.defaults,
    "psmnist": race.long_sequences,
    "rules": tables.rules,
    "spiking": tables.spiking,
    "control": tables.control,
    "rivals": tables.rivals,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.paper", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds the folders in lab.PATHS")
    parser.add_argument("--records", type=Path, default=ROOT / "build" / "paper.json", help="delete it to start afresh")
    parser.add_argument("--only", choices=KINDS, help="measure only these, scores first, and leave the docs alone")
    options = parser.parse_args()
    lab = Lab(options.data, options.records, [options.only] if options.only else list(KINDS))
    for task in ("row-mnist", "npz"):
        if not lab.has(task):
            parser.error(f"there is no {options.data / PATHS[task]}")
    torch.set_flush_denormal(True)  # as the fused layer does for itself

    sections = {name: make(lab) for name, make in SECTIONS.items()}
    figure = figures.draw(lab, PAGE.with_suffix(".png"))
    if "times" in lab.kinds and "environment" not in lab.records:
        lab.records["environment"] = environment()
        lab.save()
    if options.only:
        return

    env = lab.records["environment"]
    sections["hardware"] = (
        f"Measured on {env['cores']} cores of an {env['cpu']} ({env['instruction_set']}), "
        f"with torch {env['versions']['torch']}."
    )
    figure.savefig(PAGE.with_suffix(".png"), dpi=90)
    text = PAGE.read_text("utf-8")
    for name, content in sections.items():
        text = re.sub(rf"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{content}\n\2", text, flags=re.DOTALL)
    PAGE.write_text(text, "utf-8")
    RESULTS.mkdir(exist_ok=True)
    shutil.copy(options.records, RESULTS / "paper.json")


if __name__ == "__main__":
    main()
