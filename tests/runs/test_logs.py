"""Resuming truncates logs by their content, even if another program has rewritten them."""

import shutil
from pathlib import Path

import pytest
from support import (
    ENV,
    NO_LEARNING,
    assert_logs_have_no_repeats,
    read_episodes,
    read_json_lines,
    train,
)

from bathyal.reports.history import find_runs

SETTINGS = NO_LEARNING | {"agent.calibration_steps": 0}


def map_cells(transform):
    return lambda text: "".join(
        ",".join(transform(line.split(","))) + "\n" for line in text.splitlines()
    )


EDITS = {
    "crlf_and_bom": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "no_final_newline": str.rstrip,
    "truncated_last_line": lambda text: text + "999,40",
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "empty_rows": lambda text: text + ",,,,,,\n\n",
    "quoted": map_cells(lambda cells: [f'"{cell}"' for cell in cells]),
    "integers_as_floats": map_cells(lambda cells: [c + ".0" * c.isdigit() for c in cells]),
    "reordered": map_cells(reversed),
}


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    """A run whose logs reach step 200, and whose newest checkpoint is at step 100."""
    run = tmp_path_factory.mktemp("original")
    for steps in (100, 200):
        train(run, ENV, SETTINGS, steps=steps)
    shutil.rmtree(run / "checkpoints/000002")
    return run


@pytest.fixture
def run(original_run):
    return shutil.copytree(original_run, Path("run"))


def list_rows(run):
    return [{**row, "seconds": None} for row in read_episodes(run)]


@pytest.mark.parametrize("edit", EDITS)
def test_resume_after_an_edit_gives_the_same_episodes(run, original_run, edit, caplog):
    episodes = run / "episodes.csv"
    episodes.write_text(EDITS[edit](episodes.read_text()), newline="")
    (history,) = find_runs([run])
    assert history.episodes["return"].tolist() == [
        float(episode["return"]) for episode in read_episodes(original_run)
    ]
    train(run, ENV, SETTINGS, steps=200)
    assert list_rows(run) == list_rows(original_run)
    assert not caplog.messages


@pytest.mark.parametrize("edit", ["crlf_and_bom", "no_final_newline", "truncated_last_line"])
def test_resume_after_an_edit_keeps_previous_metrics(run, edit):
    expected = [line for line in read_json_lines(run, "metrics.jsonl") if line["env_steps"] <= 100]
    metrics = run / "metrics.jsonl"
    metrics.write_text(EDITS[edit](metrics.read_text()), newline="")
    train(run, ENV, SETTINGS, steps=200)
    assert read_json_lines(run, "metrics.jsonl")[: len(expected)] == expected
    assert_logs_have_no_repeats(run)


def test_invalid_lines_are_backed_up_and_extra_columns_are_kept(run, caplog):
    episodes = run / "episodes.csv"
    edited = "My results\n" + map_cells(lambda cells: ["note", *cells])(episodes.read_text())
    episodes.write_text(edited)
    train(run, ENV, SETTINGS, steps=200)
    assert (run / "episodes.csv.1.bak").read_text() == edited
    assert "episodes.csv.1.bak" in caplog.text
    assert read_episodes(run)[0]["note"] == "note"
    assert_logs_have_no_repeats(run)
