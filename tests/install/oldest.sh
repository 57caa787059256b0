#!/usr/bin/env bash
# Runs the tests of the command, the readers, the estimators and the checkpoints on the oldest version that
# pyproject.toml allows of each package. check.sh does the same for torch, and `make check-all` for Triton.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT

oldest=$("$python" - <<'PYTHON'
import tomllib

project = tomllib.load(open("pyproject.toml", "rb"))["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + extras["learn"] + extras["events"]:
    if not requirement.startswith(("torch", "triton")):
        print(requirement.replace(">=", "=="))
PYTHON
)
# The tests' own pandas has to suit the oldest NumPy.
"$python" -m pip install --quiet --no-warn-conflicts --no-compile --only-binary :all: --target "$packages" $oldest pandas
SCIPY_ARRAY_API=1 PYTHONPATH=$packages${PYTHONPATH:+:$PYTHONPATH} "$python" -m pytest tests/learn tests/test_checkpoint.py "$@"
