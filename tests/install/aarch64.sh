#!/usr/bin/env bash
# Cross-builds the extension for 64-bit Arm into build/aarch64, and runs its tests there under qemu-user.
# Arguments go to pytest. The first run downloads about 3 GB: torch for Arm comes with its CUDA libraries.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/build/aarch64

if ! type aarch64-linux-gnu-g++ qemu-aarch64 mmdebstrap >/dev/null; then
  echo "skipped the Arm build: it needs Debian's packages g++-aarch64-linux-gnu, qemu-user and mmdebstrap"
  exit
fi

if [ ! -e "$work/python" ]; then
  rm -rf "$work" && mkdir -p "$work"
  mmdebstrap --quiet --variant=extract --arch=arm64 --skip=check/qemu \
    --include=python3,python3-distutils,libpython3-dev,libstdc++6,libgomp1 bookworm "$work/root"
  "${PYTHON:-python3}" -m pip install --quiet --no-compile --target "$work/packages" --constraint constraints.txt \
    --only-binary :all: --python-version 3.11 $(printf -- '--platform manylinux_2_%s_aarch64 ' {17..36}) \
    --platform manylinux2014_aarch64 torch numpy scipy scikit-learn safetensors pytest hypothesis pybind11 setuptools
  # torch reads the processor's model from these files, which qemu looks for under the root first.
  identification=$work/root/sys/devices/system/cpu/cpu0/regs/identification
  mkdir -p "$identification" "$work/root/proc"
  echo 0x00000000414fd0c1 >"$identification/midr_el1"
  printf 'processor\t: %s\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0c\n\n' \
    $(seq 0 $(($(nproc --all) - 1))) >"$work/root/proc/cpuinfo"
  # With -0, sys.executable is this script, so that tests can start Python again.
  cat >"$work/python" <<SCRIPT
#!/bin/sh
export PYTHONSAFEPATH=1 PYTHONDONTWRITEBYTECODE= PYTHONHOME="$work/root/usr" PYTHONPATH="$work/lib:$work/packages"
exec qemu-aarch64 -cpu neoverse-n1 -L "$work/root" -0 "\$0" "$work/root/usr/bin/python3" "\$@"
SCRIPT
  chmod +x "$work/python"
fi

rm -rf "$work/lib"
CPPFLAGS="-idirafter $work/root/usr/include" \
  "$work/python" setup.py --quiet build --force --build-base "$work/build" --build-lib "$work/lib"
[ $# -gt 0 ] || set -- tests/cpu tests/slp tests/conv/test_engines.py --ignore tests/cpu/test_team.py
"$work/python" -m pytest --override-ini "pythonpath=$work/lib ." "$@"
