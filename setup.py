"""Builds the C++ extension. All other packaging is in pyproject.toml."""

import os
import platform
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

if sys.platform == "win32":
    sys.exit("cola-kernels needs GCC or Clang, on Linux or macOS. On Windows, install it in WSL.")

# Narrowest first. Of an inline function that several objects share, the linker keeps the first copy, so in this
# order no object can end up calling code for a wider instruction set than its own.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() in ("x86_64", "AMD64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mprfchw"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", "-mprfchw"]
# On Arm, GCC would otherwise print pages of notes on how its versions before 10 passed pairs of vectors.
KERNEL_FLAGS = ["-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
# On x86 the baseline serves only processors without AVX2, which are rare, so it gets fewer optimisations.
FALLBACK = "baseline" if "avx2" in INSTRUCTION_SETS else None

# `make sanitize` names one instruction set here, and gets only that one, under AddressSanitizer and UBSan.
SANITIZER_FLAGS = []
if only := os.environ.get("COLA_SANITIZE"):
    INSTRUCTION_SETS = {only: INSTRUCTION_SETS[only]}
    SANITIZER_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-wrapv", "-Og", "-g1"]
    SANITIZER_FLAGS += [f"-DCOLA_ONLY_ISA={only}"]


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").glob(pattern))


class BuildPerInstructionSet(build_ext):
    """Compiles csrc/bindings once and csrc/kernels once for each instruction set."""

    def openmp_flags(self) -> list[str]:
        """Without OpenMP the kernels run on one thread."""
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text("#include <omp.h>\nint main() { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=["-fopenmp"], target_lang="c++")
            except (CompileError, LinkError):
                return []
        return ["-fopenmp"]

    def joined(self, folder: str) -> str:
        """One file that includes all of a folder's, so that pybind11 and the shared templates are compiled once."""
        whole = Path(self.build_temp, f"{folder}.cpp")
        whole.parent.mkdir(parents=True, exist_ok=True)
        whole.write_text("".join(f'#include "{folder}/{Path(file).name}"\n' for file in sources(f"{folder}/*.cpp")))
        return str(whole)

    def build_extension(self, ext: Pybind11Extension) -> None:
        openmp = self.openmp_flags()
        kernels, jobs = self.joined("kernels"), [(self.joined("bindings"), "bindings", ["-O2"])]
        for isa, flags in INSTRUCTION_SETS.items():
            flags = [f"-DCOLA_ISA={isa}", "-O1" if isa == FALLBACK else "-O3", *KERNEL_FLAGS, *flags]
            jobs.append((kernels, isa, flags))

        def compile_one(job: tuple[str, str, list[str]]) -> str:
            source, folder, flags = job
            flags = [*ext.extra_compile_args, *openmp, *flags, *SANITIZER_FLAGS]
            folder = os.path.join(self.build_temp, folder)
            return self.compiler.compile([source], folder, include_dirs=ext.include_dirs, extra_postargs=flags)[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, reversed(jobs)))[::-1]  # the longest jobs first
        flags = [*ext.extra_link_args, *openmp, *SANITIZER_FLAGS]
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), extra_postargs=flags, target_lang="c++"
        )


extension = Pybind11Extension("cola_kernels._C", sources("bindings/*.cpp"), include_dirs=["csrc"], cxx_std=17)
setup(ext_modules=[extension], cmdclass={"build_ext": BuildPerInstructionSet})
