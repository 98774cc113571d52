"""Run one measurement in a separate process: python -m benchmarks.job MODULE:FUNCTION JSON."""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent

# The malloc thresholds equal those that Bathyal sets through mallopt.
_PEER_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(256 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    "CUDA_VISIBLE_DEVICES": "",
}


def run_measurement(function: str, *arguments: Any, peer_python: str | None = None) -> Any:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | (_PEER_ENVIRONMENT if peer_python else {})
    command = [peer_python or sys.executable, "-m", __name__, function, json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as directory:
        process = subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True, check=False
        )
        if process.returncode:
            raise SystemExit(f"{function}{arguments} failed:\n{process.stderr[-4000:]}")
        return json.loads(Path(directory, "result.json").read_text())


if __name__ == "__main__":
    result = pkgutil.resolve_name(f"benchmarks.{sys.argv[1]}")(*json.loads(sys.argv[2]))
    Path("result.json").write_text(json.dumps(result))
