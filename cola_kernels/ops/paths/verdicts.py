"""Whether a path has passed its trial on this machine. Verdicts are kept beside Triton's compiled kernels."""

import hashlib
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.nvidia.driver import libcuda_dirs
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources

from cola_kernels import gpu
from cola_kernels.gpu.common import runtime
from cola_kernels.ops.paths import trial
from cola_kernels.ops.paths.job import Job, Refused

PASSED = "passed"


class Verdict(NamedTuple):
    """`too_large` marks the one failure that is nobody's fault."""

    fault: str | None
    too_large: bool = False


_known: dict[Hashable, Verdict] = {}


def of(job: Job, path: str) -> Verdict:
    """The kept verdict, or else that of a trial now."""
    key = job.device, job.key, path
    if key not in _known:
        _known[key] = _load(job, path) or judge(job, path, job.on_cpu)
    return _known[key]


def judge(job: Job, path: str, oracle: Callable[..., Any]) -> Verdict:
    """Runs a trial. An error may pass, as when a compiler is installed, so only this process remembers it."""
    if runtime.capturing(job.device):
        raise RuntimeError("these kernels are new to this GPU; make the same call once before the CUDA graph's capture")
    trial.wait_for(job.device)  # so that an error of earlier work is not blamed on the path
    try:
        with torch.inference_mode():
            fault = trial.find_fault(job, path, oracle)
    except torch.OutOfMemoryError:
        raise
    except torch.AcceleratorError as error:
        _save(job, path, f"it crashed ({_first_line(error)})")
        error.add_note(f"cola-kernels' {path} path crashed in its trial. The next process will do without it.")
        raise
    except Exception as error:
        return rule_out(job, path, error)
    _save(job, path, fault or PASSED)
    verdict = _known[job.device, job.key, path] = Verdict(fault)
    return verdict


def rule_out(job: Job, path: str, error: Exception) -> Verdict:
    """For the rest of this process."""
    verdict = Verdict(f"{type(error).__name__}: {_first_line(error)}", isinstance(error, OutOfResources | Refused))
    _known[job.device, job.key, path] = verdict
    return verdict


@cache
def machine(device: torch.device) -> dict[str, str]:
    """All that a verdict depends on, other than the job."""
    properties = torch.cuda.get_device_properties(device)
    sources = sorted(Path(gpu.__file__).parent.rglob("*.py"))
    return {
        "gpu": properties.name,
        "architecture": f"sm_{properties.major}{properties.minor}",
        "multiprocessors": str(properties.multi_processor_count),
        "driver": _driver(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "kernels": _digest([source.read_bytes() for source in sources])[:16],
    }


def _driver() -> str:
    """The library's name ends in the driver's version, except under WSL, where its size must tell."""
    library = Path(libcuda_dirs()[0], "libcuda.so.1").resolve()
    return f"{library.name}, {library.stat().st_size} bytes"


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _load(job: Job, path: str) -> Verdict | None:
    file = get_cache_manager(_digest(machine(job.device))).get_file(f"{_digest(job.key)}.{path}")
    text = Path(file).read_text() if file else ""
    return Verdict(None if text == PASSED else text) if text else None


def _save(job: Job, path: str, text: str) -> None:
    get_cache_manager(_digest(machine(job.device))).put(text, f"{_digest(job.key)}.{path}", binary=False)
