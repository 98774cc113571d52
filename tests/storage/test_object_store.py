"""A run directory on a local S3 server."""

import signal
import subprocess
import threading
import time
import uuid
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer
from support import (
    COMMAND,
    ENV,
    QUICK,
    assert_logs_have_no_repeats,
    make_child_environment,
    read_checkpoint,
    read_full_state,
    read_json_lines,
    read_summary,
    train,
    wait_until,
)
from werkzeug.serving import WSGIRequestHandler

import bathyal
from bathyal import InputError, TrainingError
from bathyal.policies.evaluation import evaluate
from bathyal.storage import lease
from bathyal.storage.store import open_store


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        boto3.client("s3").create_bucket(Bucket="runs")
        yield variables
    server.stop()


@pytest.fixture
def url(s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1)
    return f"s3://runs/{uuid.uuid4().hex}"


def test_run_in_a_bucket_matches_run_on_disk(url):
    for out in (url, "disk"):
        for steps in (200, 400, 600):
            run = train(out, ENV, QUICK | {"replay.capacity": 150}, steps=steps)
    assert read_full_state(url) == read_full_state(run)
    assert sorted(open_store(url).list_files("checkpoints")) == sorted(
        open_store(run).list_files("checkpoints")
    )
    assert_logs_have_no_repeats(url)
    assert evaluate(url, 2) == evaluate(run, 2)
    assert bathyal.load(f"{url}/checkpoints/000003/last.safetensors").learner_steps > 0
    assert bathyal.train(f"{url}/config.toml", out=url, steps=700, quiet=True).path == url
    assert sum("tfevents" in name for name in open_store(url).list_files("")) == 4
    assert bathyal.report(url) == f"{url}/report.html"
    assert b"Training return" in open_store(url).read("report.html")
    assert list(Path().iterdir()) == [Path("disk")]


@pytest.mark.slow
def test_killed_run_resumes_from_the_bucket_after_its_lease_expires(url, s3, tmp_path):
    command = [
        *COMMAND,
        "train",
        "--env",
        ENV,
        "--out",
        url,
        "--set",
        "checkpoint.every_seconds=0.2",
    ]
    with subprocess.Popen(
        command, env=make_child_environment(**s3, TMPDIR=str(tmp_path))
    ) as process:
        wait_until(
            lambda: (
                (checkpoint := read_checkpoint(url)) and checkpoint.manifest.replay.env_steps > 1500
            )
        )
        process.send_signal(signal.SIGKILL)
    steps, rows = read_checkpoint(url).manifest.progress.env_steps, read_full_state(url)[2]
    train(url, ENV, steps=steps + 400)
    assert read_summary(url)["env_steps"] == steps + 400
    assert read_full_state(url)[2].keys() > rows.keys()
    assert read_json_lines(url, "failures.jsonl")[0]["part"] == "the main process"
    assert_logs_have_no_repeats(url)


def test_second_signal_ends_a_run_whose_store_is_unresponsive(url, s3, monkeypatch):
    def block_request(handler):
        released.wait()
        run_wsgi(handler)

    released, run_wsgi = threading.Event(), WSGIRequestHandler.run_wsgi
    command = [*COMMAND, "train", "--env", ENV, "--out", url]
    with subprocess.Popen(
        command, env=make_child_environment(**s3), stderr=subprocess.PIPE
    ) as process:
        try:
            wait_until(lambda: open_store(url).has_file("summary.json"))
            monkeypatch.setattr(WSGIRequestHandler, "run_wsgi", block_request)
            process.terminate()
            assert any(line.startswith(b"Saving") for line in process.stderr)
            time.sleep(1)  # otherwise it is ignored as a duplicate of the first signal
            process.terminate()
            assert process.wait(20) == 128 + signal.SIGTERM
        finally:
            process.kill()
            released.set()


def test_concurrent_run_is_rejected(url, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 20)
    with open_store(url).acquire_lock(), pytest.raises(InputError, match="another run is writing"):
        train(url, ENV, steps=10)
    assert read_checkpoint(url) is None


def test_run_that_lost_its_lease_cannot_write(url, monkeypatch):
    monkeypatch.setattr(lease.Lease, "_renew_periodically", lambda _: None)
    paused_store = open_store(url)
    with paused_store.acquire_lock():
        expected_summary = read_summary(train(url, ENV, steps=8))
        with pytest.raises(TrainingError, match="another run has taken over"):
            paused_store.write("summary.json", b"{}")
    assert read_summary(url) == expected_summary


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("s3://missing/run", "bucket does not exist"),
        ("nonesuch://runs/run", "Protocol not known"),
        (Path("s3://runs/run"), "neither a path nor a URL"),
    ],
)
def test_invalid_url_is_rejected(s3, out, message):
    with pytest.raises(InputError, match=message):
        train(out, ENV, steps=10)
    assert not list(Path().iterdir())
