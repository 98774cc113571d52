"""Compiled kernels on machines that lack OpenMP or a writable cache directory."""

import os
import subprocess
import sys
from pathlib import Path

from support import make_child_environment

from bathyal.accel import kernels

CONCURRENT_CALLS = """
from concurrent.futures import ThreadPoolExecutor
import numba, numpy as np
from bathyal.accel.kernels import parallel

@parallel
def sum_range(count):
    total = 0.0
    for i in numba.prange(count):
        total += np.sqrt(i)
    return total

with ThreadPoolExecutor(4) as pool:
    totals = set(pool.map(sum_range, [2_000_000] * 100))
print(numba.threading_layer(), len(totals))
"""


def test_concurrent_kernel_calls_work_without_openmp_or_writable_cache(tmp_path):
    Path("script.py").write_text(CONCURRENT_CALLS)
    Path("__pycache__").touch()  # unlike permissions, a file at this path also blocks root
    unwritable = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), os.devnull)
    environment = make_child_environment(
        NUMBA_THREADING_LAYER="workqueue", TMPDIR=str(tmp_path), **unwritable
    )
    output = subprocess.check_output([sys.executable, "script.py"], env=environment, text=True)
    assert output.split() == ["workqueue", "1"]
    assert any(tmp_path.glob("bathyal-numba-*/*/script.sum_range*.nbc"))


def test_temporary_cache_directory_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels.tempfile, "tempdir", str(tmp_path))
    make_directory = kernels._make_temporary_cache_directory.__wrapped__
    shared_directory = make_directory()
    assert make_directory() == shared_directory
    shared_directory.chmod(0o777)
    assert make_directory() != shared_directory
