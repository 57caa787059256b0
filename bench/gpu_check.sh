#!/usr/bin/env bash
# Builds, tests and times the GPU back end within 10 minutes, offline, with the packages that $PYTHON already has.
# Without a GPU it rehearses the same stages through Triton's interpreter, and records nothing.
set -u
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD:$PWD/python_api${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false
export JAX_COMPILATION_CACHE_DIR=$PWD/build/jax JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0

if "$python" -c "import torch; print(torch.cuda.get_device_name())" 2>/dev/null; then
    unset TRITON_INTERPRET
    patience=1 record=--record training=(--device cuda --backend triton)
else
    echo "No GPU: this is a rehearsal, and its times mean nothing."
    export TRITON_INTERPRET=1
    patience=10 record=--benchmark-max-time=0 training=(--device cpu --backend auto) # too many steps to interpret
fi
# Most of the time goes into compiling, which parallel workers share out.
workers=()
if "$python" -c "import xdist" 2>/dev/null; then
    workers=(--numprocesses auto --maxprocesses 12)
fi

summary=() failed=0
# stage NAME END COMMAND...: interrupts the command END seconds after the script began, so later stages get their turn.
stage() {
    local name=$1 left=$(($2 * patience - SECONDS)) began=$SECONDS status=124
    shift 2
    printf '\n== %s\n' "$name"
    if ((left > 0)); then
        timeout --signal=INT --kill-after=8 "$left" "$@"
        status=$?
    fi
    case $status in
    0) summary+=("passed       $name, $((SECONDS - began)) s") ;;
    124 | 137) summary+=("OUT OF TIME  $name") failed=1 ;;
    *) summary+=("FAILED       $name") failed=1 ;;
    esac
}

pytest=("$python" -m pytest -q --tb=short -p no:cacheprovider)
suite=(tests/nn tests/ops tests/conv tests/gpu --ignore=tests/gpu/test_{compile,first_contact,hardware}.py)
stage "build" 120 "$python" setup.py -q build_ext --inplace
stage "cola-kernels check" 260 "$python" -m cola_learn check
stage "the suite" 360 env OMP_NUM_THREADS=1 "${pytest[@]}" "${workers[@]}" -m "triton and not full" "${suite[@]}"
stage "races, hangs and large sizes" 420 env OMP_NUM_THREADS=1 "${pytest[@]}" "${workers[@]}" -m "" tests/gpu/test_hardware.py
stage "training" 435 "$python" -m cola_learn train adding "${training[@]}"
if ((${#workers[@]})); then
    stage "compiling for the benchmark" 480 "${pytest[@]}" "${workers[@]}" --benchmark-disable bench/test_gpu.py
fi
benchmarks=(bench/test_gpu.py bench/test_rnn.py -k "test_gpu or cuda")
stage "the benchmark" 585 env BENCH_RESULTS="${BENCH_RESULTS:-bench/results/gpu}" "${pytest[@]}" $record "${benchmarks[@]}"

printf '\n'
printf '%s\n' "${summary[@]}"
exit $failed
