"""Saving a result: killed at every step, out of disk, repeated, and never over a different one."""

import csv
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from scit.basics import InputError
from scit.results import check_out, read_result, save_result, write_table
from scit.results.bundles import replacing, settle, write_text
from scit.results.report import render_report
from scit.rules.digests import digest
from scit.table_files import read_parquet

STORED = Path(__file__).parent / "fixtures" / "result-v1"


@pytest.fixture
def verdict():
    return read_result(STORED)


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("scit.results.report.render_report", lambda verdict: verdict.headline)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".scit.lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def changed(verdict, **about):
    return replace(verdict, about=verdict.about | about)


def test_format_one_still_opens_and_still_gets_its_verdict(verdict):
    assert (verdict.status, verdict.necessity, verdict.layers) == ("active_carrier", "full", (2,))
    assert all(isinstance(site, tuple) for site in verdict.heads)
    assert set(verdict.tables) == {"segments", "windows"} and verdict.about["n"] == 24
    assert (2,) in set(verdict.rows["layers"])
    again = digest(verdict.rows, verdict.about).judge()
    assert (again.segment, again.heads, again.wanted) == ("latent", verdict.heads, ())


def test_a_result_comes_back_whole(verdict, tmp_path, no_figures):
    save_result(verdict, tmp_path)
    again = read_result(tmp_path)
    assert (again.to_dict(), again.checks) == (verdict.to_dict(), verdict.checks)
    pd.testing.assert_frame_equal(again.rows, verdict.rows)
    pd.testing.assert_frame_equal(again.tables["windows"], verdict.tables["windows"])


def test_rounding_and_device_are_no_difference(verdict, tmp_path, no_figures):
    save_result(verdict, tmp_path)
    noise = np.random.default_rng(0).normal(0, 2e-3, len(verdict.rows))
    rows = verdict.rows.assign(logp_recipient=verdict.rows["logp_recipient"] + noise)
    elsewhere = changed(verdict, model=verdict.about["model"] | {"device": "cuda", "name": "moved"})
    save_result(replace(elsewhere, rows=rows), tmp_path)
    assert read_result(tmp_path).about["model"]["device"] == "cuda"


@pytest.mark.parametrize("key", ["seed", "pairs_hash", "thresholds", "checkpoint_hash", "scores"])
def test_a_different_result_is_replaced_only_on_request(verdict, tmp_path, no_figures, key):
    save_result(verdict, tmp_path)
    (tmp_path / "tables" / "mine.csv").write_text("kept")
    before = contents(tmp_path)
    other = {
        "checkpoint_hash": changed(verdict, model=verdict.about["model"] | {key: "other"}),
        "scores": replace(verdict, rows=verdict.rows.assign(logp_recipient=-1.0)),
    }.get(key, changed(verdict, **{key: 7}))
    with pytest.raises(InputError, match=f"{key}.*--overwrite"):
        save_result(other, tmp_path)
    assert contents(tmp_path) == before
    save_result(replace(other, tables={}), tmp_path, overwrite=True)
    assert set(contents(tmp_path)) == {
        *("verdict.json", "scores.parquet", "report.html", "tables/mine.csv")
    }


@pytest.mark.parametrize("name", ["report.html", "verdict.json", "tables/windows.csv"])
def test_someone_elses_file_is_not_replaced(verdict, tmp_path, no_figures, name):
    write_text("theirs", tmp_path / name)
    with pytest.raises(InputError, match="--overwrite"):
        save_result(verdict, tmp_path)
    assert contents(tmp_path) == {name: b"theirs"}


def test_an_index_cannot_delete_outside_its_folder(verdict, tmp_path, no_figures):
    write_text("kept", tmp_path / "outside")
    listed = {"files": ["../outside", str(tmp_path / "outside")]}
    write_text(json.dumps(listed), tmp_path / "out" / "verdict.json")
    save_result(verdict, tmp_path / "out", overwrite=True)
    assert (tmp_path / "outside").exists()


def test_bad_folders_get_one_line(tmp_path):
    shutil.copytree(STORED, out := tmp_path / "out")
    with pytest.raises(InputError, match="Cannot write to"):
        check_out(out / "verdict.json", {})
    (out / "scores.parquet").write_bytes(b"PAR1")
    for folder in (out, tmp_path / "absent"):
        with pytest.raises(InputError, match="holds no whole result"):
            read_result(folder)
    (out / "verdict.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="needs a newer scit"):
        read_result(out)


def test_a_write_that_the_system_refuses_changes_nothing(verdict, tmp_path, no_figures):
    save_result(verdict, tmp_path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(InputError, match="Cannot write to"):
            save_result(changed(verdict, seed=1), tmp_path, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def write_edition(out, edition, names):
    with replacing(out, "index.json", {"edition": edition}) as stage:
        for name in names:
            write_text(edition, stage / name)


def killed_at(step, action):
    """Run `action` in a child that gets SIGKILL before its `step`-th rename or deletion."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == signal.SIGKILL
    steps = iter(range(step, -1, -1))

    def hook(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir") and not next(steps):
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(hook)
        action()
    finally:
        os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_step_leaves_one_whole_edition(tmp_path):
    editions, seen = {"old": ["a", "b"], "new": ["a", "tables/c"]}, []
    for step in range(100):
        write_edition(out := tmp_path / str(step), "old", editions["old"])
        killed = killed_at(step, lambda out=out: write_edition(out, "new", editions["new"]))
        visible = {name: text for name, text in contents(out).items() if name[0] != "."}
        assert len({text for name, text in visible.items() if name != "index.json"}) <= 1
        if "index.json" in visible:
            assert set(visible) == {"index.json", *json.loads(visible["index.json"])["files"]}
        settle(out, "index.json")
        seen.append(edition := json.loads((out / "index.json").read_text())["edition"])
        assert [(out / name).read_text() for name in editions[edition]] == [edition] * 2
        if not killed:
            break
    assert not killed and seen[0] == "old" and seen.count("new") > 5


HOSTILE = ["=cmd|' /C calc'!A0", "+SUM(A1)", "-2+3", "@x", "\t=1", " =1", "-1\n=2"]


def test_spreadsheets_get_text_and_numbers(tmp_path):
    table = pd.DataFrame({"=head": [*HOSTILE, "-3", "a\rb"], "number": -0.5})
    write_table(table, tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(newline="") as file:
        texts, numbers = zip(*csv.reader(file), strict=True)
    assert texts == ("'=head", *(f"'{text}" for text in HOSTILE), "-3", "a\rb")
    assert set(numbers[1:]) == {"-0.5"}


def test_markdown_renders_as_the_text_itself(tmp_path):
    mistune = pytest.importorskip("mistune")
    texts = ["a|b", "<img src=x>", "[a](b)", "*a* _b_ `c` ~~d~~", "&lt;", "back\\slash", "a_b"]
    write_table(pd.DataFrame({"text": texts, "n": -1}), tmp_path / "t.md")
    page = mistune.html((tmp_path / "t.md").read_text())
    assert re.findall("<td[^>]*left[^>]*>(.*)</td>", page) == list(map(mistune.escape, texts))


def test_a_grouped_table_keeps_its_labels(tmp_path):
    table = pd.DataFrame({"key": ["a", "a"], "x": [1, 3]}).groupby("key").agg(["mean"])
    write_table(table, tmp_path / "t.parquet")
    assert read_parquet(tmp_path / "t.parquet").to_dict("records") == [{"key": "a", "x mean": 2}]


def test_a_full_report_has_every_part_and_obeys_no_text(verdict):
    attack = '"><script>$\\frac{$</script>'
    about = {"model": verdict.about["model"] | {"name": attack}, "not_run": {attack: attack}}
    rows = verdict.rows.assign(decoded_text=attack)
    page = render_report(replace(changed(verdict, task=attack, **about), rows=rows))
    assert "<script" not in page and page.count("<img") == 4 + 2 + len(verdict.tables)
    assert all(part in page for part in ("Figure 2", "Figure 3", "Threshold audit", "Staged agree"))


def test_a_report_below_the_gate_draws_no_patch(verdict):
    rows = verdict.rows.assign(decoded_win=verdict.rows["decoded_win"] & (verdict.rows["pair"] < 6))
    judged = replace(digest(rows, verdict.about).judge(), rows=rows)
    page = render_report(
        replace(judged, about=verdict.about | {"full": False}, example=verdict.example)
    )
    assert "No call" in page and page.count("<img") == 1 and "Source controls" in page


def test_results_and_collecting_need_no_torch():
    code = "import sys, scit.results; assert 'matplotlib' not in sys.modules\n"
    code += "import scit.collect, scit.results.report; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
