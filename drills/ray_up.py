"""`make drill-ray-up`: `ray up`, a job and `ray down`, over ssh between namespaces. Needs root."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import yaml

from drills import namespaces
from drills.checks import (
    format_settings,
    list_workers,
    read_json_lines,
    read_saved_steps,
    read_summary,
    require,
    require_logs_without_repeats,
    wait_until,
)

_ROOT = Path(__file__).parents[1]
_AWS_ONLY_KEYS = ("docker", "available_node_types", "head_node_type", "max_workers")
_SSH_USER = "drill"
_DASHBOARD_URL = "http://127.0.0.1:8265"  # forwarded by `ray dashboard`


def build_local_config(head_ip: str, worker_ips: list[str], key_path: Path) -> dict[str, Any]:
    """Return deploy/ray-up.yaml with Ray's local provider in place of AWS and Docker."""
    config = yaml.safe_load((_ROOT / "deploy/ray-up.yaml").read_text())
    return {key: value for key, value in config.items() if key not in _AWS_ONLY_KEYS} | {
        "cluster_name": "bathyal-drill",
        "provider": {"type": "local", "head_ip": head_ip, "worker_ips": worker_ips},
        "auth": {"ssh_user": _SSH_USER, "ssh_private_key": str(key_path)},
    }


def start_sshd(machine: namespaces.Machine, key_path: Path) -> None:
    """Accept `key_path` for an alias of root whose home directory is private to `machine`."""
    variables = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(_ROOT),
        "TMPDIR": namespaces.DISK,
        # The learner and a shard then leave less than the one CPU that an actor requests.
        "RAY_OVERRIDE_RESOURCES": '{"CPU": 2}',
    }
    exports = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
    machine.write_file(f"{namespaces.DISK}/.bashrc", "".join(exports))
    account = f"{_SSH_USER}:*:0:0::{namespaces.DISK}:/bin/bash\n"
    machine.write_file(f"{namespaces.DISK}/passwd", account + Path("/etc/passwd").read_text())
    machine.run_command("mount", "--bind", f"{namespaces.DISK}/passwd", "/etc/passwd")
    machine.run_command("mkdir", "/run/sshd")
    options = [f"-oHostKey={key_path}", f"-oAuthorizedKeysFile={key_path}.pub", "-oStrictModes=no"]
    machine.run_command(shutil.which("sshd") or "/usr/sbin/sshd", "-f", os.devnull, *options)


def require_pid_isolation(machine: namespaces.Machine, key_path: Path) -> None:
    """`ray stop` ends every Ray process in /proc, so an ssh session must see only `machine`'s."""
    options = ["-oStrictHostKeyChecking=no", f"-oUserKnownHostsFile={os.devnull}", "-q"]
    command = ["ssh", "-i", key_path, *options, f"{_SSH_USER}@{machine.address}"]
    links = subprocess.check_output([*command, "readlink /proc/[0-9]*/ns/pid; true"], text=True)
    require(
        set(links.split()) == {machine.pid_namespace},
        f"ssh sessions on {machine.address} see only its own PID namespace",
    )


def train_and_stop(
    run_directory: Path, head: namespaces.Machine, worker: namespaces.Machine
) -> None:
    """Submit a job from the repository's root, and end it with `ray job stop`."""
    from ray.job_submission import JobSubmissionClient  # the import reads RAY_AUTH_MODE

    arguments = ["deep-sea", "--out", str(run_directory), "--actors", "1", "--steps", "1e9"]
    arguments += format_settings(stop__when_solved="false", checkpoint__every_seconds=0)
    arguments += format_settings(cluster__reliable_nodes="tier=reliable", cluster__room_seconds=300)
    submission = subprocess.Popen(["deploy/submit.sh", *arguments], cwd=_ROOT)

    def has_trained() -> bool:
        require(submission.poll() is None, "the job runs until it is stopped")
        return any("loss" in metrics for metrics in read_json_lines(run_directory, "metrics.jsonl"))

    wait_until("the learner updates", has_trained, 600)
    head_names, worker_names = (list_workers(_DASHBOARD_URL, m.address) for m in (head, worker))
    print(f"The head runs {head_names}, and the worker {worker_names}", flush=True)
    require("the learner" in head_names, "the learner is on the node labelled tier=reliable")
    require(any("actor" in name for name in worker_names), "the actor is on the worker")

    logged_steps = read_json_lines(run_directory, "metrics.jsonl")[-1]["env_steps"]
    (job,) = JobSubmissionClient(_DASHBOARD_URL).list_jobs()
    subprocess.run(["ray", "job", "stop", job.submission_id], check=True)
    submission.wait()
    step_count = read_summary(run_directory)["env_steps"]
    require(read_saved_steps(run_directory) == step_count >= logged_steps, "`ray job stop` saves")
    require_logs_without_repeats(run_directory)


def is_dashboard_forwarded() -> bool:
    return not subprocess.run(["ray", "job", "list"], capture_output=True).returncode


def main() -> None:
    namespaces.enter_namespaces()
    with tempfile.TemporaryDirectory() as directory:
        # A new HOME has no token, so `ray up` must create one and copy it to both machines.
        os.environ |= {"HOME": directory, "TMPDIR": directory, "RAY_AUTH_MODE": "token"}
        os.environ["RAY_API_SERVER_ADDRESS"] = _DASHBOARD_URL
        key_path, config_path = Path(directory, "key"), Path(directory, "cluster.yaml")
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key_path], check=True)
        head, worker = machines = [namespaces.Machine(number) for number in (2, 3)]
        for machine in machines:
            start_sshd(machine, key_path)
            require_pid_isolation(machine, key_path)
        config = build_local_config(head.address, [worker.address], key_path)
        config_path.write_text(yaml.safe_dump(config))

        # With a terminal as stdin, Ray's `ssh -tt` would switch it to raw mode.
        subprocess.run(["ray", "up", "--yes", config_path], stdin=subprocess.DEVNULL, check=True)
        subprocess.Popen(["ray", "dashboard", config_path], stdin=subprocess.DEVNULL)
        wait_until("the head starts Ray on the worker", lambda: worker.is_running("raylet"))
        wait_until("`ray dashboard` forwards the port", is_dashboard_forwarded)
        train_and_stop(Path(directory, "run"), head, worker)

        subprocess.run(["ray", "down", "--yes", config_path], stdin=subprocess.DEVNULL, check=True)
        wait_until("every raylet ends", lambda: not any(m.is_running("raylet") for m in machines))
    print("The `ray up` drill passed")


if __name__ == "__main__":
    main()
