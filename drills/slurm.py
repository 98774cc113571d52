"""`make drill-slurm`: deploy/slurm.sh on two Slurm nodes, through a time limit. Needs root."""

import os
import subprocess
import tempfile
from pathlib import Path

from drills import namespaces
from drills.checks import (
    format_settings,
    read_json_lines,
    read_summary,
    require,
    require_logs_without_repeats,
    wait_until,
)

_SCRIPT = Path(__file__).parents[1] / "deploy/slurm.sh"
_BUDGET_SECONDS = 60  # Slurm checks time limits every 30 s
_CONFIG = """
ClusterName=drill
SlurmctldHost={hostname}({gateway})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={directory}
SlurmdSpoolDir=/run/slurmd
SlurmdPidFile=/run/slurmd.pid
SlurmctldPidFile={directory}/slurmctld.pid
NodeName=n[0-1] NodeAddr={addresses} CPUs=2 RealMemory=4000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def run_command(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True).strip()


def trigger_time_limit(job_id: str) -> None:
    """Once the job trains, move its time limit to within the script's 3 minutes of warning."""
    wait_until(
        "the job trains",
        lambda: any("loss" in metrics for metrics in read_json_lines("run", "metrics.jsonl")),
        600,
    )
    elapsed_minutes = int(run_command("squeue", "--noheader", "--format=%M").split(":")[0])
    run_command("scontrol", "update", f"JobId={job_id}", f"TimeLimit={elapsed_minutes + 3}")
    wait_until(
        "the job is requeued", lambda: "Restarts=1" in run_command("scontrol", "show", "job")
    )
    run_command("scontrol", "update", f"JobId={job_id}", "TimeLimit=UNLIMITED")


def main() -> None:
    namespaces.enter_namespaces()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["SLURM_CONF"] = f"{directory}/slurm.conf"
        machines = [namespaces.Machine(index) for index in (2, 3)]
        names = {
            "hostname": run_command("hostname", "-s"),
            "gateway": namespaces.GATEWAY,
            "directory": directory,
        }
        addresses = ",".join(machine.address for machine in machines)
        Path("slurm.conf").write_text(_CONFIG.format(**names, addresses=addresses))
        run_command("slurmctld")
        for index, machine in enumerate(machines):
            machine.run_command("slurmd", "-N", f"n{index}")
        options = ["--parsable", "--output=job.log", "--export=ALL,HOME=/run"]
        job = ["deep-sea", "--out", "run", "--seconds", _BUDGET_SECONDS, "--actors", 3]
        job += format_settings(stop__when_solved="false")
        job_id = run_command("sbatch", *options, _SCRIPT, *job)
        try:
            trigger_time_limit(job_id)
            wait_until("the job ends", lambda: not run_command("squeue", "--noheader"), 900)
        finally:
            print(log := Path("job.log").read_text())
        require("Stopped and saved" in log and "Resuming" in log, "the job saves and is requeued")
        require("JobState=COMPLETED" in run_command("scontrol", "show", "job"), "the job succeeds")
        require(read_summary("run")["seconds"] >= _BUDGET_SECONDS, "the run reaches its budget")
        require(not read_json_lines("run", "failures.jsonl"), "nothing is lost")
        require(not Path(f"/tmp/ray-{job_id}").exists(), "Ray's temporary directory is removed")
        require_logs_without_repeats("run")
    print("The Slurm drill passed")


if __name__ == "__main__":
    main()
