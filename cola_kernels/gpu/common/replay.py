"""CUDA graphs of per-step launches, and the workspaces whose addresses they hold."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch

from cola_kernels.gpu.common import runtime
from cola_kernels.gpu.common.graph import Graph

GRAPH_STEPS = 32  # at most, in one graph
MOST_KEPT = 16
# Of all kept workspaces together. The steps of one that is larger take longer than their launches.
MOST_KEPT_BYTES = 512 * 2**20


class Sized(Protocol):
    nbytes: int


Kept = TypeVar("Kept", bound=Sized)
_kept: dict[Hashable, Any] = {}
_lock = threading.Lock()


class Replays:
    """Graphs of one workspace's launches, by their number of steps."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.recorded: dict[int, list[runtime.Launch]] = {}
        self.graphs: dict[int, Graph] = {}

    def run(self, launch_steps: Callable[[int], None], steps: int) -> None:
        """Runs `launch_steps(steps)` exactly once. It must only call `runtime.launch`, always with the same arguments.

        The first run is direct, and compiles and loads the kernels. Within the caller's own capture, all are.
        """
        if runtime.INTERPRETED or runtime.capturing(self.device):
            launch_steps(steps)
        elif steps not in self.recorded:
            with runtime.recording() as launches:
                launch_steps(steps)
            self.recorded[steps] = launches
        else:
            if steps not in self.graphs:
                self.graphs[steps] = Graph(self.recorded[steps])
            self.graphs[steps].replay()


class Captures:
    """Graphs of work that includes torch's operators, which only a stream capture can record.

    A capture can make other threads' calls fail: see `graph`. So it waits until this is the only Python thread.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seen: set[int] = set()
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run(self, work: Callable[[int], None], form: int) -> None:
        """Runs `work(form)` exactly once. It must always do the same, at the same addresses, and never wait."""
        if runtime.INTERPRETED or runtime.capturing(self.device):
            return work(form)
        if form in self.seen and form not in self.graphs and threading.active_count() == 1:
            self.graphs[form] = _capture(lambda: work(form))
        if form in self.graphs:
            return self.graphs[form].replay()
        work(form)
        self.seen.add(form)


def _capture(work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Records without running. torch.cuda.graph would also synchronise and empty the allocator's cache."""
    graph, current, side = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), torch.cuda.Stream()
    # A capture sets, and may create, tensors of the random generator that all graphs share. So it must be in order
    # with the caller's work, and must not make them inference tensors.
    side.wait_stream(current)
    with torch.cuda.stream(side), torch.inference_mode(False):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    current.wait_stream(side)
    return graph


@contextmanager
def borrow(key: Hashable, device: torch.device, make: Callable[[], Kept]) -> Iterator[Kept]:
    """The workspace kept under `key` for the current stream, or a new one. One that an error interrupts is dropped.

    A caller's capture gets a new one, from the graph's own memory pool, which keeps it for as long as the graph lives.
    """
    if runtime.capturing(device):
        yield make()
        return
    key = key, device, torch.cuda.current_stream(device) if device.type == "cuda" else None
    with _lock:
        workspace = _kept.pop(key, None)
    workspace = workspace or make()
    yield workspace
    if workspace.nbytes <= MOST_KEPT_BYTES:
        with _lock:
            _kept[key] = workspace
            while len(_kept) > MOST_KEPT or sum(each.nbytes for each in _kept.values()) > MOST_KEPT_BYTES:
                del _kept[next(iter(_kept))]
