"""Simulated machines: Linux namespaces on an isolated bridge."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

GATEWAY = "10.77.0.1"  # this process, which also serves the object store
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_IN_NAMESPACE_VARIABLE = "BATHYAL_DRILL"
DISK = "/run"  # each machine mounts its own tmpfs here
_BOOT_SCRIPT = f"""
mount -t tmpfs disk {DISK} && mount -t tmpfs shm /dev/shm && ip link set lo up && echo
trap exit TERM
while :; do sleep 1000 & wait; done
"""


def enter_namespaces() -> None:
    """Re-execute this program in new namespaces. Its exit kills every process that it started."""
    if _IN_NAMESPACE_VARIABLE not in os.environ:
        command = [*_UNSHARE, *["--map-root-user"] * bool(os.geteuid()), *sys.orig_argv]
        os.execvpe(command[0], command, os.environ | {_IN_NAMESPACE_VARIABLE: "1"})
    for arguments in (
        "link set lo up",
        "link add hub up type bridge",
        f"addr add {GATEWAY}/24 dev hub",
    ):
        _run_ip(arguments)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]  # no proxy is reachable from here


class Machine:
    def __init__(self, host_number: int) -> None:
        self.address = f"10.77.0.{host_number}"
        self._interface = f"veth{host_number}"
        self._process = psutil.Popen([*_UNSHARE, "sh", "-c", _BOOT_SCRIPT], stdout=subprocess.PIPE)
        self._process.stdout.readline()
        (self._init,) = self._process.children()
        _run_ip(
            f"link add {self._interface} master hub up type veth peer eth0 netns {self._init.pid}"
        )
        self.run_command("ip", "addr", "add", f"{self.address}/24", "dev", "eth0")
        self.run_command("ip", "link", "set", "eth0", "up")
        self.run_command("ip", "route", "add", "default", "via", GATEWAY)

    def run_command(self, *command: str) -> None:
        subprocess.run(
            ["nsenter", f"--target={self._init.pid}", "--net", "--mount", "--pid", *command],
            env=os.environ | {"HOME": DISK, "TMPDIR": DISK},
            stdout=subprocess.DEVNULL,
            check=True,
        )

    @property
    def pid_namespace(self) -> str:
        return str(Path(f"/proc/{self._init.pid}/ns/pid").readlink())

    def write_file(self, path: str, text: str) -> None:
        """`path` is absolute, in this machine's mount namespace."""
        Path(f"/proc/{self._init.pid}/root{path}").write_text(text)

    def is_running(self, name: str) -> bool:
        with suppress(psutil.Error):
            return any(p.name() == name and p.status() != "zombie" for p in self._init.children())
        return False

    def set_connected(self, is_connected: bool) -> None:
        """While disconnected, the machine's packets are dropped silently."""
        _run_ip(f"link set {self._interface} {'master hub' if is_connected else 'nomaster'}")

    def kill(self) -> None:
        """Disconnect first, so that no peer sees its connections close."""
        if self._process.poll() is None:
            self.set_connected(False)
            _run_ip(f"link delete {self._interface}")
            self._init.terminate()  # the kernel then kills all its processes
            self._process.wait()

    def count_bytes_sent(self) -> int:
        return psutil.net_io_counters(pernic=True)[self._interface].bytes_recv


def count_bytes_to_gateway() -> int:
    return psutil.net_io_counters(pernic=True)["hub"].bytes_recv


def _run_ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)
