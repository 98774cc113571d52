import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from support import TESTS, run_cli

import bathyal
from bathyal import InputError
from bathyal.reports import tables
from bathyal.reports.curves import Curve, compute_band, compute_rolling_returns
from bathyal.reports.drawing import draw_visit_map
from bathyal.reports.figures import build_figures
from bathyal.reports.groups import group_runs
from bathyal.reports.history import find_runs
from bathyal.runs.progress import Progress


def copy_fixture_run(name, edits=(), version=3):
    shutil.copytree(TESTS / f"data/format-{version}", name)
    config = Path(name, "config.toml")
    for key, value in dict(edits).items():
        config.write_text(re.sub(rf"(?m)^{key} = .*", f"{key} = {value}", config.read_text()))
    return name


def render_page(run):
    return Path(bathyal.report(run)).read_text()


def parse_tags(page):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(Path(page).read_text())
    return tags


def test_report_is_self_contained_and_does_not_import_torch():
    for version in (1, 2, 3):
        copy_fixture_run(f"runs/{version}", version=version)
    copy_fixture_run("runs/4", {"seed": 1})
    code = "import sys, bathyal; bathyal.report('runs'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    page, tags = Path("runs/report.html").read_text(), parse_tags("runs/report.html")
    links = [
        value
        for _, attributes in tags
        for key, value in attributes.items()
        if key in ("src", "href")
    ]
    assert all(link.startswith(("data:", "#")) for link in links)
    assert {"polygon", "img"} <= {tag for tag, _ in tags}
    for title in ("Training return", "Head disagreement", "Return per head", "Throughput"):
        assert title in page
    assert "nan" not in page


def test_user_text_is_html_escaped():
    text = "<script>alert(1)</script> {{ 7 * 7 }} %s"
    for name in ("<b onclick=x>", "b"):
        copy_fixture_run(name, {"id": f"'{text}'", "name": f"'{text}{name}'"})
    assert run_cli("report", "<b onclick=x>", "b").stdout == "Wrote report.html\n"
    assert not [
        tag
        for tag, attributes in parse_tags("report.html")
        if tag == "script" or "onclick" in attributes
    ]
    assert "&lt;script&gt;alert(1)&lt;/script&gt; {{ 7 * 7 }} %s" in Path("report.html").read_text()


def test_seeds_are_pooled_and_groups_are_labelled_by_differing_settings():
    for seed in (0, 1):
        for size, heads in ((10, 20), (10, 5), (9, 5)):
            edits = {"seed": seed, "mapping_seed": seed, "size": size, "heads": heads}
            copy_fixture_run(f"runs/{seed}-{size}-{heads}", edits | {"keep": 1 + seed})
    sections = group_runs(find_runs(["runs", "runs/0-9-5", Path("runs").absolute()]))
    assert [
        (title, [(label, len(runs)) for label, runs in groups]) for title, groups in sections
    ] == [
        ("bathyal/DeepSea-v0, size=9", [("bsp", 2)]),
        ("bathyal/DeepSea-v0, size=10", [("bsp, heads=5", 2), ("bsp, heads=20", 2)]),
    ]


def test_seed_without_reward_is_included_in_comparison():
    (run,) = find_runs([copy_fixture_run("run")])
    runs = [
        run._replace(summary=run.summary.model_copy(update={"first_reward_step": step}))
        for step in (10, 30, None)
    ]
    assert tables.build_comparison_table([runs])["First reward, step"] == [("30", "10 to never")]
    assert tables.build_summary_lines(runs) == ["No reward was found in 1 of 3 runs."]


def test_missing_success_metric_counts_as_zero():
    (run,) = find_runs([copy_fixture_run("run")])
    metrics = {name: values for name, values in run.metrics.items() if name != "success_share"}
    (section,) = group_runs([run, run._replace(metrics=metrics)])
    (figure,) = (
        figure for figure in build_figures(section, {"bsp": 0}) if figure.title == "Successes"
    )
    assert figure.charts["env_steps"].lines[0].area


def test_running_run_shows_latest_logged_metrics():
    summary = Path(copy_fixture_run("run"), "summary.json")
    summary.write_text(Progress().make_summary("running").model_dump_json())
    columns = tables.build_comparison_table([find_runs(["run"])])
    assert (columns["Env steps"][0].text, columns["First reward, step"][0].text) == ("400", "40")


def test_band_is_confidence_interval_of_mean_and_repeats_last_value_of_ended_run():
    levels = np.random.default_rng(0).normal(size=400)
    x, mean, low, high, *_ = compute_band([Curve(np.array([0, 9]), np.full(2, y)) for y in levels])
    assert mean == pytest.approx(levels.mean())
    assert high - low == pytest.approx(2 * 1.96 * levels.std() / 20, rel=0.1)
    x, mean, *_ = compute_band([Curve(np.r_[0, 1], np.r_[0, 4]), Curve(np.r_[0, 2], np.r_[0, 0])])
    assert (x.tolist(), mean.tolist()) == ([0, 1, 2], [0, 2, 2])
    assert compute_rolling_returns(Curve(np.arange(4), np.r_[1, 3, 5, 9]), 2).y.tolist() == [
        1,
        2,
        4,
        7,
    ]


def test_visit_map_of_huge_grid_is_downsampled():
    visit_map = draw_visit_map(np.array([(-(10**9), 0, 1), (10**9, 10**9, 7)], float))
    assert (visit_map.visited_count, visit_map.max_visits, len(visit_map.data_url) < 9000) == (
        2,
        7,
        True,
    )


def test_map_caption_states_grid_size_only_if_known():
    visits = Path(copy_fixture_run("run"), "visits.csv")
    visits.write_text("row,column,visits\n0,0,3\n4,10,1\n")
    assert "2 cells visited, within 5 \N{MULTIPLICATION SIGN} 11" in render_page("run")
    visits.write_text(visits.read_text() + "10,10,0\n")
    assert "2 of 11 \N{MULTIPLICATION SIGN} 11 cells" in render_page("run")


def test_partial_last_lines_and_windows_encoding_do_not_change_parsed_logs():
    (clean,) = find_runs([copy_fixture_run("clean")])
    for file in Path(copy_fixture_run("windows")).glob("*.*"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n").rstrip())
    summary = Path(copy_fixture_run("torn"), "summary.json")
    summary.write_text(re.sub(r'"status": "\w+"', '"status": "running"', summary.read_text()))
    for name, partial_line in (("episodes.csv", "101,4"), ("metrics.jsonl", '{"env_st')):
        Path("torn", name).write_text(Path("torn", name).read_text() + partial_line)
    for run in find_runs(["windows", "torn"]):
        np.testing.assert_equal(run[3:], clean[3:])


def test_report_renders_run_with_empty_logs():
    Path(copy_fixture_run("run"), "metrics.jsonl").write_text("")
    Path("run/episodes.csv").write_text("")
    assert "bathyal/DeepSea-v0" in Path(bathyal.report("run")).read_text()


def test_invalid_input_raises_and_overwrites_nothing():
    with pytest.raises(InputError, match="no run in nowhere"):
        bathyal.report("nowhere")
    Path(copy_fixture_run("run"), "report.html").write_text("mine")
    with pytest.raises(InputError, match="not a Bathyal report"):
        bathyal.report("run")
    assert Path("run/report.html").read_text() == "mine"
    episodes = Path("run/episodes.csv")
    episodes.write_text(episodes.read_text().replace("\n2,8,", "\n2,,"))
    with pytest.raises(InputError, match="line 3 has no finite env_steps"):
        bathyal.report("run", out="other.html")
    episodes.write_text(episodes.read_text().replace("return", "score"))
    with pytest.raises(InputError, match=r"episodes\.csv: .* no column return"):
        bathyal.report("run", out="other.html")
