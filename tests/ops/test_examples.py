import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["own_cell", "encoder"])
def test_the_example_learns(name):
    """The targets have a variance of 1 or 2, and the encoder's first codes say almost nothing about them."""
    names = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert (names["result"].loss if name == "encoder" else names["loss"]) < 0.03
