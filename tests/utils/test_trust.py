"""Opening a run imports only code that the user has trusted."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import run_cli, train

import bathyal
from bathyal import InputError
from bathyal.utils import trust

MODULE = """
import gymnasium, pathlib, torch, toys
pathlib.Path(__file__).with_name("imported").touch()
gymnasium.register("Own-v0", toys.Counter, kwargs={"length": 3})
def make_torso(shape):
    return torch.nn.Linear(*shape, 4)
"""


@pytest.fixture
def project(monkeypatch):
    """A run that references a module in its directory, with import state as in a new process."""
    Path("project").mkdir()
    Path("project/own_code.py").write_text(MODULE)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(Path("project").absolute())
        train("project", "own_code:Own-v0", steps=8, torso="own_code:make_torso")
    del sys.modules["own_code"], bathyal.gymnasium.registry["Own-v0"]
    monkeypatch.setattr(trust, "_trusted_digests", set())
    Path("project/imported").unlink()
    yield Path("project")
    sys.modules.pop("own_code", None)
    bathyal.gymnasium.registry.pop("Own-v0", None)


def test_run_trained_by_this_user_opens(project, monkeypatch):
    monkeypatch.syspath_prepend(project.absolute())
    assert bathyal.evaluate(project, 1).returns == [3]


def test_untrusted_code_is_listed_and_not_imported(project, monkeypatch):
    download = shutil.copytree(project, Path("download"))
    monkeypatch.syspath_prepend(download.absolute())
    openers = [
        lambda **options: bathyal.evaluate(download, **options),
        lambda **options: bathyal.load(download, **options),
        lambda **options: train("new", "toys:Counter-v0", start_from=download, **options),
        lambda **options: train(download, "toys:Counter-v0", **options),
        lambda **options: bathyal.train(download / "config.toml", **options),
        lambda **options: bathyal.sweep(download / "config.toml", **options),
        lambda **options: bathyal.train(
            next(download.glob("checkpoints/*/config.toml")), **options
        ),
        lambda **options: bathyal.watch(download, **options),
    ]
    for open_run in openers:
        with pytest.raises(InputError, match="add --trust") as error:
            open_run()
        assert "agent.torso=own_code:make_torso" in str(error.value)
        assert "env.id=own_code:Own-v0" in str(error.value)
    bathyal.report(download)
    assert not (download / "imported").exists()
    assert openers[0](trust=True).mean_return == 3


def test_a_weights_file_cannot_name_a_function_to_call(capsys):
    train("run", "CartPole-v1", steps=4)
    file = next(Path("run").glob("checkpoints/*/last.safetensors"))
    with safe_open(file, "numpy") as stored:
        metadata = stored.metadata()
    metadata["agent"] = json.dumps(json.loads(metadata["agent"]) | {"torso": "builtins:print"})
    save_file(load_file(file), "other.safetensors", metadata)
    with pytest.raises(InputError, match=r"agent\.torso=builtins:print"):
        bathyal.load("other.safetensors")
    assert not capsys.readouterr().out


def test_a_command_in_a_runs_directory_imports_nothing_from_it():
    train("run", "CartPole-v1", steps=4)
    for optional_module in ("torchvision", "cv2", "cupy", "dill", "optree"):
        Path(f"run/{optional_module}.py").write_text("open('imported', 'w')")
    result = run_cli("export", ".", cwd="run", python_options=["-P"])
    assert result.returncode == 0
    assert result.stderr.splitlines() == ["Exported the last weights (update 0)"]
    assert not Path("run/imported").exists()
