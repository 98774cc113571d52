#!/usr/bin/env bash
# Train on a Slurm allocation. With Bathyal's environment active, and the arguments of
# `bathyal train` after the script:
#
#   sbatch --nodes=4 --time=24:00:00 deploy/slurm.sh atari --actors 120 --out runs/pong
#
# For a GPU learner, add your site's option for GPUs, such as --gpus-per-node=1.
# Shortly before the time limit the run saves and the job is requeued, until the budget is spent.
#
#SBATCH --job-name=bathyal
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=B:USR1@180
#SBATCH --open-mode=append
set -euo pipefail

if [[ " $* " != *" --out"[\ =]* ]]; then
  echo "error: give --out, or a requeued job would start afresh" >&2
  exit 2
fi

# A token for this job alone. It travels in the environment, which other users cannot read.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_TMPDIR=/tmp/ray-$SLURM_JOB_ID # short, since socket paths start with it

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
host=$(scontrol show node "${nodes[0]}" | grep -oP 'NodeAddr=\K\S+')
# A free port on this node, the head: Ray's default, 6379, is also Redis's.
port=$(python -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
address=$host:$port

start_ray() { # A step for each node, so that losing one ends no other.
  # shellcheck disable=SC2016 # Ray would count the machine's cores, not the job's
  srun --nodes=1 --ntasks=1 --nodelist="$1" --overlap --whole --cpu-bind=none \
    bash -c 'exec ray start --block --num-cpus="$SLURM_CPUS_ON_NODE" "$@" >/dev/null' ray "${@:2}" &
  step_pids+=($!)
}

remove_ray_directories() { # Ray must end first, or it would recreate its log files.
  local node
  kill "${step_pids[@]}" 2>/dev/null || true
  wait "${step_pids[@]}" || true
  for node in "${nodes[@]}"; do
    timeout 20 srun --nodes=1 --ntasks=1 --nodelist="$node" --overlap rm -rf "$RAY_TMPDIR" &
  done
  wait
}

joined() {
  timeout 20 python -c '
import sys, ray
ray.init(sys.argv[1])
sys.exit(sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]))' "$address" "$1" &>/dev/null
}

wait_for_nodes() {
  local deadline=$((SECONDS + 180))
  until joined "$1"; do
    ((SECONDS < deadline)) || return 1
    sleep 2
  done
}

driver="" requeue="" step_pids=()
trap 'requeue=yes; kill -TERM "$driver" 2>/dev/null || true' USR1

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
wait_for_nodes 1 || { echo "error: Ray did not start on ${nodes[0]}" >&2 && exit 1; }
for node in "${nodes[@]:1}"; do
  start_ray "$node" --address="$address"
done
wait_for_nodes "${#nodes[@]}" || echo "Going on without some nodes" >&2

status=143
if [[ -z $requeue ]]; then
  bathyal train --address "$address" "$@" &
  driver=$!
  # A trap cuts `wait` short, so wait again until the run has saved and gone.
  while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done
  wait "$driver" && status=0 || status=$?
fi

if [[ $status == 0 || $status == 143 ]]; then
  remove_ray_directories
else
  echo "Ray's logs are in $RAY_TMPDIR on each node" >&2
fi
if [[ $requeue && $status == 143 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status" # Slurm ends any remaining steps
