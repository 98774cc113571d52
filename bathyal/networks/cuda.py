"""Diagnoses why torch cannot use this machine's NVIDIA GPU."""

import os
import re
import shutil
import subprocess
import warnings
from contextlib import suppress
from pathlib import Path

import torch

_PCI_DEVICES, _DEVICE_FILES = Path("/sys/bus/pci/devices"), Path("/dev")
_NVIDIA_VENDOR_ID, _DISPLAY_CLASS_PREFIX = "0x10de", "0x03"
_NVIDIA_SMI_TIMEOUT_SECONDS = 10


def find_cuda_problem(index: int = 0) -> str | None:
    """Why torch cannot run on `cuda:index`, or None if it can."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                return _find_device_problem(index)
            if _are_gpus_hidden():
                cause = f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}"
            elif torch.version.cuda is None:
                cause = f"torch {torch.__version__} was built without CUDA"
            else:
                torch.cuda.init()  # raises with the driver's error
                cause = "none is visible"
        except (AssertionError, RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            first_sentence = re.split(
                r"\.\s|\n", str(caught_warnings[0].message if caught_warnings else error)
            )[0]
            cause = f"{_describe_build()} reports: {first_sentence}"
    return f"torch finds 0 GPUs that it can use: {cause}"


def find_unusable_gpu() -> str | None:
    """As `find_cuda_problem`, but None if there is no NVIDIA GPU, or the user has hidden it."""
    if _are_gpus_hidden() or not (problem := find_cuda_problem()):
        return None
    return problem if _has_nvidia_gpu() else None


def describe_cpu_fallback(problem: str, machine: str = "this machine") -> str:
    return (
        f"Training on the CPU, although {machine} has an NVIDIA GPU: {problem}. Install a driver "
        "and a torch build that support it, or set learner.device=cpu"
    )


def _find_device_problem(index: int) -> str | None:
    if index >= (device_count := torch.cuda.device_count()):
        return f"torch finds {device_count} GPUs here"
    capability = torch.cuda.get_device_capability(index)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # A binary (sm) runs on later minor versions only; PTX (compute) on every later version.
    if not targets or any(
        (int(major), int(minor)) <= capability and (kind != "sm" or int(major) == capability[0])
        for kind, major, minor in targets
    ):
        return None  # a ROCm build lists no such targets
    return (
        f"{torch.cuda.get_device_name(index)} has compute capability {capability[0]}."
        f"{capability[1]}, and {_describe_build()} supports only "
        + ", ".join(torch.cuda.get_arch_list())
    )


def _describe_build() -> str:
    return f"torch {torch.__version__} (built for CUDA {torch.version.cuda})"


def _are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _has_nvidia_gpu() -> bool:
    """The PCI bus shows a GPU that has no driver; only nvidia-smi shows one under WSL."""
    if torch.cuda.device_count() or any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        return True
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, device_class = (
                (device / name).read_text().strip() for name in ("vendor", "class")
            )
            if vendor == _NVIDIA_VENDOR_ID and device_class.startswith(_DISPLAY_CLASS_PREFIX):
                return True
    with suppress(OSError, subprocess.SubprocessError):
        if program := shutil.which("nvidia-smi"):
            command = [program, "-L"]
            return b"GPU" in subprocess.check_output(command, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS)
    return False
