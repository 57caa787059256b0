"""Every kernel compiles for sm_80 and sm_90 within its budget. This needs no GPU."""

import re

import pytest

from cola_kernels.cells import LIF, Tanh
from tests.gpu import offline
from tests.gpu.offline import paths_of

KIB = 1024
# A multiprocessor's L1 cache, of which shared memory is a part, and the most shared memory for one program.
L1 = {80: 192 * KIB, 90: 256 * KIB}
SHARED = {80: 163 * KIB, 90: 227 * KIB}
# What is not resident has no path to fall back on, so it must also fit the smaller GPUs, such as sm_86.
SHARED_ANYWHERE = 99 * KIB


def assert_within_budget(usages, capability):
    for usage in usages:
        assert usage.shared + usage.spilled * usage.threads <= L1[capability], usage
        assert usage.shared <= (SHARED[capability] if usage.name == "run_steps" else SHARED_ANYWHERE), usage
        assert usage.name == "run_steps" or usage.spilled <= 512, usage


def cases(rows, usual, capabilities=(80, 90)):
    """Each row for each target. Only the `usual` ones run by default."""
    for row in rows:
        for capability in capabilities:
            marks = () if (capability, *row)[: len(usual[0])] in usual else pytest.mark.full
            yield pytest.param(capability, *row, marks=marks, id="-".join(map(str, (capability, *row))))


# Close to the most registers that the table allows: the target, path, precision, cell, sizes B, H, D, K, and the call.
LARGEST = [
    (90, "single", "tf32", "radlif", (16, 128, 32, 16), "learn"),
    (80, "split", "tf32", "radlif", (64, 256, 64, 32), "learn"),
    (80, "single", "tf32", "tanh", (16, 128, 64, 32), "learn"),
    (80, "single", "fp16", "tanh", (32, 64, 32, 16), "learn"),
    (80, "single", "tf32", "radlif", (16, 64, 64, 32), "input_grad"),
    (80, "single", "fp32", "tanh", (16, 64, 32, 16), "input_grad"),
    (80, "single", "tf32", "radlif", (16, 128, 64, 64), "record"),
    (90, "single", "bf16", "tanh", (16, 128, 64, 64), "learn"),
    (80, "split", "bf16", "tanh", (16, 1024, 128, 128), "learn"),
    (80, "split", "tf32", "egru", (64, 128, 32, 16), "learn"),
    (80, "split", "tf32", "radlif", (32, 512, 128, 32), "learn"),
    (80, "split", "fp32", "tanh", (16, 512, 64, 16), "learn"),
    (90, "split", "tf32", "tanh", (16, 2048, 32, 16), "learn"),
    (90, "split", "tf32", "tanh", (64, 512, 64, 64), "learn"),
    (90, "split", "fp16", "tanh", (64, 128, 128, 128), "learn"),
    (90, "split", "tf32", "tanh", (128, 128, 32, 16), "learn"),
    (90, "split", "tf32", "egru", (16, 512, 64, 16), "learn"),
]


@pytest.mark.parametrize(
    ("capability", "path", "precision", "cell", "sizes", "call"),
    [pytest.param(*row, marks=pytest.mark.full if index > 1 else ()) for index, row in enumerate(LARGEST)],
)
def test_the_largest_resident_programs(compiler, capability, path, precision, cell, sizes, call):
    extras = {"learn": call != "record", "input_grad": call == "input_grad"}
    assert path in paths_of(*sizes, cell=cell, precision=precision, hopper=capability == 90, **extras)
    usages = compiler(offline.online_call, capability, sizes, precision, {"cell": cell}, path=path, **extras)
    assert "run_steps" in [usage.name for usage in usages]
    assert_within_budget(usages, capability)


# Tiles narrower than a warp's share take other routes through the compiler. float64 is for the tests on a GPU.
SMALL = {
    "ones": ("single", (1, 1, 1, 1), "tf32", {"loss": "mse", "update": "sgd"}),
    "tokens": ("single", (5, 20, 11, 4), "bf16", {"tokens": True, "cell": "rlif"}),
    "exact": ("single", (3, 9, 4, 3), "fp32", {"loss": "gaussian", "cell": Tanh(recurrent=False)}),
    "float64": ("single", (5, 20, 11, 4), "fp64", {"cell": "egru", "loss": "bce"}),
    "two parts": ("split", (1, 17, 1, 1), "tf32", {"loss": "mse", "update": "sgd"}),
    "two parts in float64": ("split", (5, 20, 11, 4), "fp64", {"cell": "radlif", "tokens": True}),
}


@pytest.mark.parametrize(("capability", "name"), list(cases([(name,) for name in SMALL], [(90, "ones")])))
def test_the_smallest_sizes(compiler, capability, name):
    path, *call = SMALL[name]
    for learn in (True, False):
        usages = compiler(offline.online_call, capability, *call, path=path, learn=learn)
        assert "run_steps" in [usage.name for usage in usages]
        assert max(usage.shared for usage in usages) <= SHARED_ANYWHERE


TILED = {
    "stack": ((200, 3000, 500, 10), {"cell": ["lru", "radlif", "egru"]}),
    "text": ((16, 512, 5000, 5000), {"tokens": True}),
    "ones": ((1, 1, 1, 1), {"loss": "mse", "update": "sgd"}),
    "regression": ((32, 300, 300, 64), {"loss": "gaussian", "cell": LIF(rate_penalty=0.1)}),
}
TILED_CASES = [(name, precision) for name in TILED for precision in ("tf32", "fp64")]
TILED_CASES += [("regression", precision) for precision in ("bf16", "fp16", "fp32")]


@pytest.mark.parametrize(("capability", "name", "precision"), list(cases(TILED_CASES, [(90, "text", "tf32")])))
def test_the_tiled_path(compiler, capability, name, precision):
    sizes, options = TILED[name]
    call = offline.online_call, capability, sizes, precision, options
    learning = compiler(*call, path="tiled", input_grad="tokens" not in options)
    assert {"forward", "read_out", "signal", "update"} <= {usage.name for usage in learning}
    assert_within_budget(learning + compiler(*call, path="tiled", learn=False), capability)


LAYERS = [(64, 128, "tf32"), (600, 1000, "tf32"), (1, 1, "fp32"), (512, 32, "fp32"), (32, 32, "fp64"), (9, 99, "fp64")]


@pytest.mark.parametrize(("capability", "B", "H", "precision"), list(cases(LAYERS, [(90, 1, 1)])))
def test_the_scans(compiler, capability, B, H, precision):
    options = {"bidirectional": True, "nonlinearity": "relu"} if B > 500 else {}
    usages = compiler(offline.rnn_calls, capability, B, H, precision, **options)
    assert {"tracking_scan", "through_cell", "signal_step"} < {usage.name for usage in usages}
    assert_within_budget(usages, capability)


# Each cell at the widest that is resident, and some that are not.
CELL_SCANS = [("radlif", 128), ("egru", 64), ("gru", 64), ("lstm", 64), ("lru", 100), ("lstm", 512), ("radlif", 200)]


@pytest.mark.parametrize(("capability", "cell", "units"), list(cases(CELL_SCANS, [(80, "gru", 64)])))
def test_the_scans_of_each_cell(compiler, capability, cell, units):
    usages = compiler(offline.cell_scans, capability, cell, units)
    assert len(usages) >= 5
    assert_within_budget(usages, capability)


@pytest.mark.parametrize("path", ["single", *(pytest.param(p, marks=pytest.mark.full) for p in ("split", "tiled"))])
def test_a_hundred_lengths_compile_once(compiler, path):
    after_one, after_all = compiler(offline.compilations_over_lengths, path)
    assert after_all == after_one > 0


def test_the_barrier_compiles_to_a_release_and_a_loop_that_acquires(compiler):
    lines = re.findall(r"\bbar\.sync|\bbra\b|\b(?:ld|st|atom|red)\.[\w.:]*global[\w.:]*", compiler(offline.barrier_ptx))
    kinds = {"release": "R", "acquire": "A", "bar.sync": "|", "bra": "^", "st.": "s", "ld.global.cg": "x", "": "."}
    order = "".join(next(letter for word, letter in kinds.items() if word in line) for line in lines)
    # This program's stores, a block barrier, the release, then a polling loop; and the others' data is read past L1.
    assert re.search(r"s[|^]*\|R[|^]*A\|*\^", order) and "x" in order, order


def test_cpu_tensors_need_the_interpreter(compiler):
    with pytest.raises(ValueError, match="cannot run on cpu, because the kernels need an NVIDIA GPU"):
        compiler(offline.call_on_the_cpu)
