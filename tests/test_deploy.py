"""The launchers' files, checked with Ray's own code. `make drill*` runs the launchers."""

import json
import os
import re
import shlex
import subprocess
import tomllib
from unittest.mock import Mock

import pytest
import ray
import yaml
from ray.autoscaler._private.command_runner import DockerCommandRunner
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config
from support import TESTS
from typer.testing import CliRunner

from bathyal.cli import app

ROOT = TESTS.parent
DEPLOY = ROOT / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")


def load_yaml(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def find_instructions(keyword):
    return re.findall(rf"^{keyword} (.*)", DOCKERFILE, re.MULTILINE)


def get_image_variables():
    return dict(
        assignment.split("=") for line in find_instructions("ENV") for assignment in line.split()
    )


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_image_uses_the_projects_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    assert find_instructions("ARG")[0].startswith(f"BASE=python:{version}-")


def test_image_has_the_system_packages_that_numba_ray_up_and_kuberay_need():
    packages = re.search(r"apt-get install ([^&]*)", DOCKERFILE)[1].split()
    assert {"libgomp1", "openssh-client", "rsync", "wget"} <= set(packages)


def test_image_exposes_gpus_under_docker_and_gke():
    variables = get_image_variables()
    assert variables["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")


@pytest.mark.parametrize(("device", "backend"), [("cpu", "cpu"), ("cuda", ""), ("cu126", "cu126")])
def test_image_installs_the_selected_torch_build_and_all_runtime_extras(tmp_path, device, backend):
    write_script(tmp_path / "pip", "true")
    write_script(tmp_path / "uv", 'echo "$UV_TORCH_BACKEND" && echo "$@"')
    (command,) = (line for line in find_instructions("RUN") if "uv pip install" in line)
    variables = {"PATH": str(tmp_path), "DEVICE": device}
    output = subprocess.check_output(command, shell=True, env=variables, text=True)
    actual_backend, arguments = output.splitlines()
    assert actual_backend == backend
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {"dev", *re.findall(r"--extra (\w+)", arguments)} == set(
        project["optional-dependencies"]
    )


def test_ray_up_mounts_the_token_in_the_image_users_home_directory():
    config = load_yaml("ray-up.yaml")
    image_variables = json.dumps(["=".join(pair) for pair in get_image_variables().items()])
    runner = DockerCommandRunner(
        config["docker"],
        log_prefix="",
        node_id="head",
        provider=None,
        auth_config=config["auth"],
        cluster_name=config["cluster_name"],
        process_runner=None,
        use_internal_ip=False,
    )
    runner.ssh_command_runner.run = run_on_host = Mock(
        side_effect=lambda command, **_: (
            image_variables.encode() if ".Env" in command else b"docker"
        )
    )
    runner.run_init(as_head=True, file_mounts={"~/.ray/auth_token": ""}, sync_run_yet=True)
    (command,) = (c.args[0] for c in run_on_host.mock_calls if c.args[0].startswith("docker run"))
    assert ":/home/bathyal/.ray/auth_token " in command


@pytest.mark.parametrize("name", ["ray-up.yaml", "ray-up-local.yaml"])
def test_ray_up_file_follows_rays_schema_and_installs_nothing(name):
    config = prepare_config(load_yaml(name))
    validate_config(config)
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    with pytest.raises(Exception, match="max_wrokers"):
        validate_config(config | {"max_wrokers": 1})


def test_ray_up_files_share_the_start_commands_that_the_drill_runs():
    aws_config, local_config = load_yaml("ray-up.yaml"), load_yaml("ray-up-local.yaml")
    for key in local_config.keys() - {"provider", "auth"}:
        assert local_config[key] == aws_config[key]
    # The local provider ignores a node type's labels, and starts no worker under autoscaler v2.
    arguments = local_config["head_start_ray_commands"][-1].split()
    assert {"--labels=tier=reliable", "RAY_enable_autoscaler_v2=0"} <= set(arguments)


def test_rayjob_starts_without_spot_pods_and_autoscales_to_its_actor_count():
    job = load_yaml("rayjob.yaml")["spec"]
    cluster = job["rayClusterSpec"]
    command = shlex.split(re.sub(r"--out \S+", "--dry-run", job["entrypoint"]))
    config = tomllib.loads(CliRunner().invoke(app, command[1:], catch_exceptions=False).stdout)
    node_types = _derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "bathyal", "namespace": "default"}, "spec": cluster}
    )["available_node_types"]

    learner = node_types["learner"]
    assert dict([config["cluster"]["reliable_nodes"].split("=")]) == learner["labels"]
    assert learner["min_workers"] == learner["resources"]["GPU"] == 1
    assert cluster["enableInTreeAutoscaling"]
    spot_groups = [group for group in cluster["workerGroupSpecs"] if "labels" not in group]
    assert all(group["replicas"] == group["minReplicas"] == 0 for group in spot_groups)
    spot_types = [node_types[group["groupName"]] for group in spot_groups]
    max_cpus = sum(spot["max_workers"] * spot["resources"]["CPU"] for spot in spot_types)
    assert config["actors"]["count"] == max_cpus
    assert cluster["rayVersion"] == ray.__version__


def test_rayjob_hides_gpus_from_pods_that_request_none():
    cluster = load_yaml("rayjob.yaml")["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        (container,) = group["template"]["spec"]["containers"]
        hides_gpus = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in container.get("env", [])
        assert hides_gpus != ("nvidia.com/gpu" in container["resources"]["limits"])


@pytest.mark.parametrize("output_options", [[], ["--out", "runs/pong"], ["--out=pong"]])
def test_submit_script_rejects_a_missing_or_relative_run_directory(output_options):
    result = subprocess.run(
        [DEPLOY / "submit.sh", "atari", *output_options], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert "--out a URL or an absolute path" in result.stderr


@pytest.mark.parametrize("train_status", [0, 1])
def test_slurm_script_removes_rays_directory_unless_training_fails(tmp_path, train_status):
    log_path = tmp_path / "commands.log"
    write_script(tmp_path / "scontrol", '[ "$2" = node ] && echo NodeAddr=head || echo "n0\nn1"')
    write_script(tmp_path / "python", "echo 45678")  # the free port; also passes the node checks
    write_script(tmp_path / "srun", f'echo srun "$@" >> {log_path}')
    write_script(tmp_path / "bathyal", f'echo bathyal "$@" >> {log_path}; exit {train_status}')
    variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[0-1]"}
    result = subprocess.run(
        [DEPLOY / "slurm.sh", "atari", "--out", "run"],
        env=variables | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    log = log_path.read_text()
    assert result.returncode == train_status
    assert "bathyal train --address head:45678 atari --out run" in log
    cleaned_nodes = re.findall(r"--nodelist=(\w+) .* rm -rf /tmp/ray-7$", log, re.MULTILINE)
    assert sorted(cleaned_nodes) == ([] if train_status else ["n0", "n1"])
    assert ("logs are in /tmp/ray-7" in result.stderr) == bool(train_status)
