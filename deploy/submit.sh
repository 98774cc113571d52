#!/usr/bin/env bash
# Train on a running cluster. Takes the arguments of `bathyal train`:
#
#   export RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265 RAY_AUTH_TOKEN=...
#   deploy/submit.sh atari --actors 32 --out s3://my-bucket/pong
#
# The current directory is uploaded, for your environment's module and settings files.
set -euo pipefail

if [[ ! " $* " =~ \ --out[\ =](/|[a-z0-9]+://) ]]; then
  echo "error: give --out a URL or an absolute path; Ray deletes the job's own directory" >&2
  exit 2
fi

# `ray job stop` waits 3 s by default: enough for the checkpoint, but not for replay's snapshot.
RAY_AUTH_MODE="${RAY_AUTH_MODE:-token}" exec ray job submit --working-dir . \
  --runtime-env-json '{"excludes": ["/runs/"], "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "120"}}' \
  -- bathyal train --address auto "$@"
