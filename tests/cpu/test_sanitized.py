import os
from pathlib import Path

import pytest

from cola_kernels.cpu.runtime import extension


@pytest.mark.skipif("libasan" not in os.environ.get("LD_PRELOAD", ""), reason="runs under `make sanitize`")
def test_the_sanitised_build_is_the_one_loaded():
    code = Path(extension.__file__).read_bytes()
    assert b"__asan_report_load" in code and b"__ubsan_handle" in code
