"""OnlineRNN.learn beside its peers on a GPU. With TRITON_INTERPRET=1 it rehearses on the CPU at tiny sizes."""

from functools import partial

import pytest
import torch

import cola_kernels as ck
from bench.harness import Table
from bench.peers import online as peers

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from cola_kernels.gpu.common import runtime  # noqa: E402
from cola_kernels.gpu.online import exchange, paths  # noqa: E402

REHEARSAL = runtime.INTERPRETED
DEVICE = torch.device("cpu" if REHEARSAL else "cuda")
pytestmark = pytest.mark.skipif(not REHEARSAL and not torch.cuda.is_available(), reason="needs a GPU")

D, K = 28, 10
SHAPES = [(2, 20)] if REHEARSAL else [(B, H) for B in (1, 16, 64) for H in (64, 128, 256, 512, 1024)]
OURS = "cola-kernels"

TF32 = Table(f"Microseconds per training step with TF32 products, D = {D} and K = {K}; cases are B, H")
FASTEST = Table("The same in each contender's fastest precision, with nn.RNN inside a CUDA graph")
SWEEP = Table("Microseconds per training step of a whole ensemble in bf16; cases are B, H")
BARRIER = Table("Microseconds per grid barrier in an empty loop; cases are the number of programs")


def steps(count):
    return 2 if REHEARSAL else count


def data(T, B):
    return torch.randn(T, B, D, device=DEVICE), torch.randint(K, (T, B), device=DEVICE)


def finished(call):
    return call if REHEARSAL else lambda: (call(), torch.cuda.synchronize())


def in_graph(build):
    """As `build`, but all steps are replayed from one CUDA graph."""

    def graphed(*arguments):
        train = build(*arguments)
        if REHEARSAL:
            return train
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                train()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            train()
        return lambda: (graph.replay(), train)  # the graph reads tensors that `train` keeps alive

    return graphed


def ours(x, y, H, K, dtype=None, members=None):
    nets = [ck.OnlineRNN(D, H, K, backend="triton", device=DEVICE) for _ in range(members or 1)]
    learn = (ck.Ensemble(nets) if members else nets[0]).learn
    train = torch.autocast(DEVICE.type, dtype, enabled=dtype is not None)(partial(learn, x, y))
    train()  # with the harness's own warm-up, this also builds the tiled path's graphs
    return train


def with_timed_paths(*arguments):
    train = ours(*arguments)

    def timed():
        torch.backends.cudnn.benchmark = not REHEARSAL
        train()
        torch.backends.cudnn.benchmark = False

    timed()
    return timed


def bptt_in(dtype):
    return in_graph(lambda x, *rest: peers.bptt(x.to(dtype), *rest))


compiled = partial(peers.compiled_loop, backend="eager" if REHEARSAL else "inductor")
# Table, name, builder, steps per call. A name that comes twice is reported at its better time.
CONTENDERS = [
    (TF32, OURS, ours, 1024),
    (TF32, "with cudnn.benchmark", with_timed_paths, 1024),
    *((TF32, "nn.RNN, BPTT", peers.bptt, T) for T in (128, 1024)),
    (TF32, "compiled PyTorch in a CUDA graph", in_graph(compiled), 64),
    *((TF32, "JAX scan", partial(peers.jax_scan, unroll=unroll), 512) for unroll in (1, 8)),
    (FASTEST, OURS, partial(ours, dtype=torch.bfloat16), 1024),
    *((FASTEST, "nn.RNN, BPTT", bptt_in(dtype), 256) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
]


@pytest.fixture(autouse=True)
def _tf32_for_the_peers():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("members", [1, 2 if REHEARSAL else 128])
@pytest.mark.parametrize(("B", "H"), SHAPES if REHEARSAL else [(16, 64), (16, 128)])
def test_sweep(measure, B, H, members):
    T = steps(4096)
    train = ours(*data(T, B), H, K, dtype=torch.bfloat16, members=members)
    measure(SWEEP, f"{B}, {H}", f"M = {members}", finished(train), per=T)


@triton.jit
def barriers(counter, fault, count, patience):
    t = 0
    while t < count:
        t += 1
        exchange.grid_barrier(counter, t * tl.num_programs(0), fault, patience)


@pytest.mark.parametrize("programs", [1] if REHEARSAL else [8, 16, 32, 64, 128])
def test_barrier(measure, programs):
    if programs > runtime.processors(DEVICE):
        pytest.skip("needs more multiprocessors")
    T, (counter, fault) = steps(4096), torch.zeros(2, 32, dtype=torch.int32, device=DEVICE)

    def call():
        arguments = counter.zero_(), fault, T, paths.PATIENCE
        runtime.launch(barriers, programs, *arguments, warps=8, launch_cooperative_grid=True)

    measure(BARRIER, str(programs), OURS, finished(call), per=T)
    assert not fault.any()


@pytest.mark.parametrize(
    ("table", "name", "build", "T"), CONTENDERS, ids=[f"{index}-{row[1]}" for index, row in enumerate(CONTENDERS)]
)
@pytest.mark.parametrize(("B", "H"), SHAPES)
def test_training(measure, B, H, table, name, build, T):
    if name == "JAX scan":
        backend = pytest.importorskip("jax").default_backend()
        if backend != "gpu" and not REHEARSAL:
            pytest.skip("needs JAX with CUDA")
    measure(table, f"{B}, {H}", name, finished(build(*data(steps(T), B), H, K)), per=steps(T))
