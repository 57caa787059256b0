#!/usr/bin/env bash
# Installs the package in each way that users do, into new environments outside the checkout, and trains there.
# Needs git, g++, clang++ and a few GB: the oldest supported torch comes with its CUDA libraries.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

environment() { rm -rf env && "${PYTHON:-python3}" -m venv env; }
pip() { env/bin/python -m pip --quiet "$@"; }
install() { pip install --no-compile --constraint "$project/constraints.txt" "$@"; }
reinstall() { install --force-reinstall --no-deps --no-cache-dir "$@"; }

# train WHAT THREADS: the main job has to learn, and two threads have to give this many.
train() {
  env/bin/cola-kernels train adding --json --save model.safetensors >report.json
  env/bin/python - "$@" <<'PYTHON'
import importlib.resources, json, os, sys
import torch, cola_kernels as ck

torch.set_num_threads(2)
score = json.load(open("report.json"))["score"]
assert score < 0.01, score  # guessing the mean gives 0.17
assert ck.cpu.threads() == min(int(sys.argv[2]), len(os.sched_getaffinity(0)))
assert all((importlib.resources.files(name) / "py.typed").is_file() for name in ("cola_kernels", "cola_learn"))
x, y = torch.randn(20, 8, 2), torch.randn(20, 8, 1)
ours, oracle = ck.load("model.safetensors"), ck.load("model.safetensors")
oracle.backend = "reference"
with ck.cpu.forced(threads=2):
    torch.testing.assert_close(ours.learn(x, y).loss, oracle.learn(x, y).loss, rtol=1e-4, atol=0)
print(f"ok: {sys.argv[1]} (torch {torch.__version__}, error {score:.4f})")
PYTHON
}

environment
git clone --quiet "$project" source
pip install build
env/bin/python -m build --outdir dist source >build.log # the wheel is built from the sdist
install dist/*.whl
train "the wheel" 2
pip uninstall --yes triton
train "the wheel, without Triton" 2

CC=clang CXX=clang++ reinstall dist/*.tar.gz
train "the sdist, built with clang" 2

printf '#!/bin/sh\ncase " $* " in *" -fopenmp "*) exit 1 ;; esac\nexec g++ "$@"\n' >no-openmp
chmod +x no-openmp
CC=$work/no-openmp CXX=$work/no-openmp reinstall "git+file://$work/source"
train "a git URL, built without OpenMP" 1

environment
pip install --no-compile torch==2.11.0 dist/*.whl
train "the wheel, with the oldest torch" 2
