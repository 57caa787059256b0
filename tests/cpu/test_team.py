"""The team of threads that all kernels share."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cola_kernels import cpu

HERE = Path(__file__).parent
two_cores = sys.platform == "linux" and len(os.sched_getaffinity(0)) > 1 and cpu.has_threads()


@pytest.fixture(scope="module")
def sanitized_team(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("g++") or "LD_PRELOAD" in os.environ:
        pytest.skip("needs GCC on Linux, and no other sanitizer")
    program = tmp_path_factory.mktemp("team") / "team_test"
    flags = ["-std=c++17", "-O1", "-g1", "-fsanitize=thread", "-fopenmp", f"-I{HERE.parents[1] / 'csrc'}"]
    subprocess.run(["g++", *flags, HERE / "team_test.cpp", "-o", program], check=True)
    # ThreadSanitizer needs addresses that are not randomised.
    command = ["setarch", platform.machine(), "--addr-no-randomize", program]
    return lambda *arguments: subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=120)


def test_the_team_and_its_barrier_have_no_data_race(sanitized_team):
    run = sanitized_team()
    assert (run.returncode, run.stderr) == (0, "")


def test_the_sanitizer_sees_a_missing_wait(sanitized_team):
    assert "data race" in sanitized_team("--skip-the-wait").stderr


@pytest.fixture(scope="module")
def crowded():
    if not two_cores or "LD_PRELOAD" in os.environ:
        pytest.skip("needs two cores on Linux, OpenMP, and no sanitizer")
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}  # so that idle threads use no time
    return json.loads(subprocess.check_output([sys.executable, HERE / "crowded.py"], env=environment))


@pytest.mark.parametrize("kernel", ["OnlineRNN", "RNN", "ConvRNN", "SLP"])
def test_one_thread_takes_over_on_a_crowded_core_and_gives_the_same_bits(crowded, kernel):
    assert crowded[kernel]["same_bits"]
    assert crowded[kernel]["share_if_forced"] > 0.35
    assert crowded[kernel]["share"] < 0.25
