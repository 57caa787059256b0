"""cola-kernels info"""

import platform
from importlib import metadata
from typing import Any

import torch

from cola_kernels import cpu
from cola_kernels.ops.backends import pick_backend
from cola_learn.cli.common import Json, report


def info(as_json: Json = False) -> None:
    """Say which back end, instruction set and threads are in use."""
    result, lines = describe()
    report(result, as_json, *lines)


def describe() -> tuple[dict[str, Any], list[str]]:
    """This machine, as JSON values and as lines of text."""
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    versions = {name: _version(name) for name in ("cola-kernels", "torch", "triton", "numpy")}
    versions["python"] = platform.python_version()
    backends = {device: pick_backend("auto", torch.device(device)) for device in ["cpu", "cuda"][: 1 + bool(gpus)]}
    result = {
        "backends": backends,
        "instruction_set": cpu.instruction_set(),
        "threads": cpu.threads(),
        "has_threads": cpu.has_threads(),
        "gpus": gpus,
        "versions": versions,
    }
    return result, [
        "back end: " + ", ".join(f"{backend} on {device}" for device, backend in backends.items()),
        f"instruction set: {cpu.instruction_set()} (this machine runs {', '.join(cpu.instruction_sets())})",
        f"threads: {cpu.threads()}" + ("" if cpu.has_threads() else " (this build has no OpenMP, and so no threads)"),
        f"GPUs: {', '.join(gpus) or 'none'}",
        *(f"{name}: {version or 'not installed'}" for name, version in versions.items()),
    ]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
