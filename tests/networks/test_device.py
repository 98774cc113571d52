"""Choosing the learner's device, with torch's CUDA functions mocked."""

import os
import re
import warnings

import pytest
import torch

import bathyal
from bathyal import InputError
from bathyal.api import prepare_setup
from bathyal.networks import cuda
from bathyal.networks.device import narrow_learner_device, select_device
from bathyal.settings.resources import describe_runtime

OLD_DRIVER_MESSAGE = (
    "The NVIDIA driver on your system is too old (found version 12020). Please update it."
)


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """A usable H100. Returns a function that overrides attributes of `torch.cuda`."""

    def override_functions(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(torch.cuda, name, function)

    (device := tmp_path / "pci" / "0000:01:00.0").mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x030200\n")
    monkeypatch.setattr(cuda, "_PCI_DEVICES", device.parent)
    monkeypatch.setattr(cuda, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    override_functions(is_available=lambda: True, device_count=lambda: 1)
    override_functions(get_arch_list=lambda: ["sm_75", "sm_80", "sm_90", "compute_100"])
    override_functions(get_device_capability=lambda _: (9, 0), get_device_name=lambda _: "H100")
    return override_functions


def mock_driver_error(gpu, message):
    def is_available():
        warnings.warn(f"CUDA initialization: {message}", stacklevel=1)
        return False

    def init():
        raise RuntimeError(message)

    gpu(is_available=is_available, init=init, device_count=lambda: 0)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("old driver", r"CUDA 13\.0.*too old \(found version 12020\)"),
        ("no driver", "Found no NVIDIA driver"),
        ("old GPU", r"V100 has compute capability 7\.0.*sm_75"),
        ("CPU build", "built without CUDA"),
    ],
)
def test_unusable_gpu_is_diagnosed_and_explicit_cuda_is_rejected(failure, cause, gpu, monkeypatch):
    if failure == "old GPU":
        gpu(get_device_capability=lambda _: (7, 0), get_device_name=lambda _: "V100")
    else:
        mock_driver_error(
            gpu, OLD_DRIVER_MESSAGE if failure == "old driver" else "Found no NVIDIA driver"
        )
    if failure == "CPU build":
        monkeypatch.setattr(torch.version, "cuda", None)
    assert select_device("auto").type == "cpu"
    with pytest.raises(InputError, match=f"learner.device is cuda, but .*{cause}") as error_info:
        prepare_setup("deep-sea", {"learner.device": "cuda"})
    assert str(error_info.value).endswith(cuda.find_unusable_gpu())


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (12, 0)])
def test_later_minor_versions_and_ptx_are_supported(capability, gpu):
    gpu(get_device_capability=lambda _: capability)
    assert (select_device("auto").type, cuda.find_unusable_gpu()) == ("cuda", None)


def test_hidden_or_absent_gpu_is_not_reported(gpu, tmp_path, monkeypatch):
    mock_driver_error(gpu, OLD_DRIVER_MESSAGE)
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert cuda.find_unusable_gpu() is None
        with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES is ''"):
            select_device("cuda")
    (tmp_path / "pci" / "0000:01:00.0" / "vendor").write_text("0x8086\n")
    monkeypatch.setenv("PATH", "")
    assert cuda.find_unusable_gpu() is None


@pytest.mark.parametrize(("device", "notice_count"), [("auto", 1), ("cpu", 0)])
def test_quiet_run_reports_cpu_fallback(device, notice_count, gpu, caplog):
    mock_driver_error(gpu, OLD_DRIVER_MESSAGE)
    gpu(is_available=lambda: False)  # torch warns only once
    bathyal.train("deep-sea", steps=20, actors=0, quiet=True, settings={"learner.device": device})
    notices = [line for line in caplog.messages if re.match("Training on the CPU.*too old", line)]
    assert len(notices) == notice_count


@pytest.mark.ray
def test_learner_on_a_cluster_reports_its_nodes_unusable_gpu(caplog, capsys):
    def make_torso(shape):  # runs in the learner's process, where it mocks that node's GPU
        from bathyal.distributed import workers

        if os.getpid() != test_pid:
            workers.find_unusable_gpu = lambda: "its driver is too old"
        return torch.nn.Linear(*shape, 4)

    test_pid = os.getpid()
    bathyal.train(env="CartPole-v1", torso=make_torso, steps=20, actors=1, address="auto")
    assert any("node 127.0.0.1 has an NVIDIA GPU: its driver" in line for line in caplog.messages)
    assert "The learner is on cpu" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        ("FrozenLake-v1", {"agent.torso": "table"}, "cpu"),
        ("CartPole-v1", {}, "cpu"),
        ("CartPole-v1", {"learner.device": "cuda"}, "cuda"),
        ("CartPole-v1", {"agent.hidden": [512, 512]}, "cuda"),
    ],
)
@pytest.mark.parametrize("actors", [0, 1])
def test_auto_keeps_small_networks_on_cpu(env, settings, expected, actors, gpu):
    config, _, task, _ = prepare_setup(None, settings, env=env, actors=actors)
    assert describe_runtime(narrow_learner_device(config, task), None).endswith(f"on {expected}")
