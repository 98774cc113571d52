import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from support import TESTS, make_child_environment

pytestmark = pytest.mark.install

ROOT = TESTS.parent
TOP_LEVEL_PACKAGES = ("actors", "distributed", "learner", "replay")


def run_command(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, **options)


@pytest.fixture
def source(tmp_path):
    """A git repository with a copy of the current working tree."""
    ignore_caches = shutil.ignore_patterns("__pycache__")
    for name in ("bathyal", *TOP_LEVEL_PACKAGES):
        shutil.copytree(
            ROOT / name, tmp_path / "source" / name, symlinks=True, ignore=ignore_caches
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    git = ["git", "-C", tmp_path / "source", "-c", "user.name=test", "-c", "user.email=t@t.test"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "tree"]):
        run_command(*git, *arguments)
    return tmp_path / "source"


def build_wheel(source):
    run_command(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", source
    )  # via an sdist
    return next(Path("dist").glob("*.whl"))


def make_read_only(package):
    """Block every cache directory with a file, which also stops root. Returns variables to set."""
    for directory in {file.parent for file in package.rglob("*.py")}:
        shutil.rmtree(directory / "__pycache__", ignore_errors=True)
        (directory / "__pycache__").touch()
    names = ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "NUMBA_CACHE_DIR")
    return dict.fromkeys(names, os.devnull)


def test_wheel_contains_every_package_file(source):
    files = [
        path.relative_to(source)
        for name in ("bathyal", *TOP_LEVEL_PACKAGES)
        for path in (source / name).rglob("*.*")
    ]
    expected = {str(path if path.parts[0] == "bathyal" else "bathyal" / path) for path in files}
    wheel_files = zipfile.ZipFile(build_wheel(source)).namelist()
    assert {name for name in wheel_files if ".dist-info/" not in name} == expected


@pytest.mark.ray
@pytest.mark.parametrize("install_source", ["wheel", "git"])
@pytest.mark.slow
def test_installed_package_trains_on_ray(source, install_source, tmp_path):
    # The venv reuses this environment's dependencies, but not its editable install's .pth file.
    venv.create("env")
    (site_packages,) = Path("env").glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    requirement = build_wheel(source) if install_source == "wheel" else f"git+{source.as_uri()}"
    offline_options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run_command("env/bin/python", "-m", "pip", "install", "-q", *offline_options, requirement)
    shutil.rmtree(source)
    environment = make_child_environment(PYTHONPATH="")
    if install_source == "wheel":
        environment |= make_read_only(site_packages / "bathyal") | {"TMPDIR": str(tmp_path)}
    code = "import bathyal.replay as r; print(r.__file__)"
    module_path = run_command(
        "env/bin/python", "-c", code, capture_output=True, text=True, env=environment
    ).stdout
    assert module_path.startswith(str(tmp_path / "env"))
    run_command(
        "env/bin/bathyal",
        "train",
        "deep-sea",
        "--actors",
        1,
        "--set",
        "env.kwargs.size=6",
        "--out",
        "run",
        env=environment,
    )
    assert json.loads(Path("run/summary.json").read_text())["status"] == "solved"
