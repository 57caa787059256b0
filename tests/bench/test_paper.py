import math
import sys

import pytest

pytest.importorskip("cpuinfo", reason="needs the bench extra")

from bench.paper.lab import Lab
from bench.paper.methods import Trial


def test_a_measurement_is_made_once_and_found_again_by_a_later_run(tmp_path):
    trial = Trial.of("lorenz", epochs=1)
    score = Lab(tmp_path, tmp_path / "records.json", ["scores"]).score(trial)
    later = Lab(tmp_path, tmp_path / "records.json", [])
    assert later.score(trial) == score < 0.1
    assert math.isnan(later.score(trial.but(seed=1))) and math.isnan(later.score(trial, "validation"))


@pytest.mark.parametrize(("best", "found"), [(0.02, 0.02), (0.08, 0.08), (0.005, 0.005), (100, 0.64)])
def test_the_search_climbs_to_the_best_rate_on_validation_data_past_runs_that_diverge(tmp_path, best, found):
    def score(trial, split):
        assert split == "validation" and trial.recipe.epochs == 1
        return math.nan if trial.recipe.lr > 2 * best else abs(math.log(trial.recipe.lr / best))

    lab = Lab(tmp_path, tmp_path / "records.json", [])
    lab.score = score
    assert lab.tuned(Trial.of("lorenz", lr=0.02, epochs=5), 1) == Trial.of("lorenz", lr=found, epochs=5)


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_memory_probe_sees_bptts_activations_and_none_in_cola(tmp_path):
    lab, activations = Lab(tmp_path, tmp_path / "records.json", ["memory"]), 1000 * 64 * 64 * 4 / 1e6
    assert (
        lab.megabytes(
            Trial.of("adding", "PyTorch", cell="tanh", rule="bptt", window=1000, hidden_size=64, batch_size=64), 1000
        )
        > activations
    )
    assert lab.megabytes(Trial.of("adding", rule="cola"), 1000) < activations / 10
