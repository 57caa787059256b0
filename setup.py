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
KERNEL_FLAGS = ["-ffp-contract=fast", "-fno-math-errno"]
# The kernels are vector code already, so of -O3 they need only its vectoriser and its unrolling.
OPTIMISE = ["-O2", "-ftree-vectorize"]
GCC_OPTIMISE = ["-fpeel-loops", "-fvect-cost-model=dynamic", "--param=vect-epilogues-nomask=0"]
# On x86 the baseline serves only processors without AVX2, which are rare, so it is built quickly instead.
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

    def supported(self, flags: list[str], program: str = "int main() {}") -> list[str]:
        """The flags if the compiler builds the program with them, and otherwise none."""
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text(program)
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=flags)
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=flags, target_lang="c++")
            except (CompileError, LinkError):
                return []
        return flags

    def joined(self, files: list[str]) -> str:
        """One file that includes them all. Each binding alone would spend five seconds on pybind11's own code."""
        whole = Path(self.build_temp, "bindings.cpp")
        whole.parent.mkdir(parents=True, exist_ok=True)
        whole.write_text("".join(f'#include "{Path(file).relative_to("csrc")}"\n' for file in files))
        return str(whole)

    def build_extension(self, ext: Pybind11Extension) -> None:
        # Without OpenMP the kernels run on one thread.
        openmp = self.supported(["-fopenmp"], "#include <omp.h>\nint main() { return omp_get_max_threads(); }\n")
        optimise = OPTIMISE + self.supported(GCC_OPTIMISE)
        jobs = [(self.joined(ext.sources), "bindings", ["-O2"])]
        for isa, flags in INSTRUCTION_SETS.items():
            flags = [f"-DCOLA_ISA={isa}", *(["-O1"] if isa == FALLBACK else optimise), *KERNEL_FLAGS, *flags]
            jobs += [(source, isa, flags) for source in sources("kernels/*.cpp")]

        def compile_one(job: tuple[str, str, list[str]]) -> str:
            source, folder, flags = job
            flags = [*ext.extra_compile_args, *openmp, *flags, *SANITIZER_FLAGS]
            folder = os.path.join(self.build_temp, folder)
            return self.compiler.compile([source], folder, include_dirs=ext.include_dirs, extra_postargs=flags)[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, jobs))
        flags = [*ext.extra_link_args, *openmp, *SANITIZER_FLAGS]
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), extra_postargs=flags, target_lang="c++"
        )


extension = Pybind11Extension("cola_kernels._C", sources("bindings/*.cpp"), include_dirs=["csrc"], cxx_std=17)
setup(ext_modules=[extension], cmdclass={"build_ext": BuildPerInstructionSet})
