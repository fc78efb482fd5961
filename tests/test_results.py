"""Saving a result: whole, out of disk, repeated, never over a different one; and its report."""

import base64
import csv
import json
import re
import resource
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import scit
from scit.basics import InputError, write_text
from scit.battery import Chart, Experiment
from scit.engine.summaries import measure
from scit.patching import Patch
from scit.questions.before_after import SCORED, WRITTEN
from scit.questions.verdicts import digest
from scit.results import check_out, read_result, save_result, write_table
from scit.results.examples import MAX_EXAMPLES, browser
from scit.results.pages import render_page
from scit.results.report import report_of
from scit.study.terms import describe
from scit.table_files import read_parquet

STORED = Path(__file__).parent / "fixtures" / "result-v1"


@pytest.fixture
def verdict():
    return read_result(STORED)


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("scit.results.report.report_of", lambda result: result.headline.encode())
    monkeypatch.setattr("scit.results.pages.page_files", lambda page, back: {"report.html": page})


@pytest.fixture(scope="module")
def natural():
    """A no-call, whose prompt cache moves most answers by score and about half in writing."""
    return scit.diagnose(scit.load("tiny-natural"), "balls", n=32)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name[0] != ".")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def exhibits(report):
    return {one.name: one for one in report.exhibits()}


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
        "thresholds": changed(verdict, thresholds=verdict.about["thresholds"] | {"floor": 0.9}),
        "scores": replace(verdict, rows=verdict.rows.assign(logp_recipient=-1.0)),
    }.get(key, changed(verdict, **{key: 7}))
    with pytest.raises(InputError, match=f"{key}.*--overwrite"):
        save_result(other, tmp_path)
    assert contents(tmp_path) == before
    save_result(replace(other, tables={}), tmp_path, overwrite=True)
    assert set(contents(tmp_path)) == {
        *("verdict.json", "scores.parquet", "pairs.parquet", "report.html", "tables/mine.csv")
    }


@pytest.mark.parametrize("name", ["report.html", "verdict.json", "tables/windows.csv"])
def test_someone_elses_file_is_not_replaced(verdict, tmp_path, no_figures, name):
    write_text("theirs", tmp_path / name)
    for overwrite in (False, True):
        with pytest.raises(InputError, match="did not write it"):
            save_result(verdict, tmp_path, overwrite)
    assert contents(tmp_path) == {name: b"theirs"}


def test_someone_elses_figure_is_refused_before_a_full_run(tmp_path):
    write_text("theirs", tmp_path / "figures" / "heads.pdf")
    with pytest.raises(InputError, match=r"heads\.pdf is in the way"):
        check_out(tmp_path, {"full": True})


def test_a_rerun_that_would_lose_a_table_is_refused(verdict, tmp_path, no_figures):
    save_result(verdict, tmp_path)
    with pytest.raises(InputError, match="the table segments, which this one lacks"):
        save_result(replace(verdict, tables={}), tmp_path)


def test_a_folder_of_the_last_release_is_ours_to_replace(verdict, tmp_path, no_figures):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    save_result(replace(verdict, tables={}), tmp_path, overwrite=True)
    assert set(contents(tmp_path)) == {
        "verdict.json",
        "scores.parquet",
        "pairs.parquet",
        "report.html",
    }


def test_an_index_cannot_delete_outside_its_folder(verdict, tmp_path, no_figures):
    write_text("kept", tmp_path / "outside")
    listed = {"format_version": 1, "files": ["../outside", str(tmp_path / "outside")]}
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
    (out / "verdict.json").write_text('{"format_version": 99}')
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


def test_a_full_result_of_the_last_release_opens_and_draws_every_table():
    verdict = read_result(STORED.with_name("full-v1"))
    shown = exhibits(report_of(verdict))
    assert (verdict.layers, verdict.heads, len(verdict.tables)) == ((2,), ((2, 3),), 25)
    assert all(shown[name].figure for name in [*verdict.tables, "verdict_mechanism"])
    assert "its values in layer 2" in shown["verdict_cache"].figure.texts[-1].get_text()


def test_a_report_obeys_no_text(verdict):
    attack = '"><script>$\\frac{$</script>'
    about = {"model": verdict.about["model"] | {"name": attack}, "not_run": {attack: attack}}
    rows, windows = verdict.rows.assign(decoded_text=attack), verdict.tables["windows"]
    tables = {"windows": windows.replace({"cache only": attack + "\x00"}), attack: windows}
    hostile = replace(changed(verdict, task=attack, **about), rows=rows, tables=tables)
    page = render_page(report_of(hostile))
    assert page.count("<script") == 1 and "Threshold audit" in page and "is not drawn" in page
    for image in re.findall('base64,([^"]*)', page):
        assert ElementTree.fromstring(base64.b64decode(image)).tag.endswith("svg")


def test_a_report_below_the_gate_shows_no_patch(verdict):
    rows = verdict.rows.assign(decoded_win=verdict.rows["decoded_win"] & (verdict.rows["pair"] < 6))
    judged = replace(digest(rows, verdict.about).judge(), rows=rows, pairs=verdict.pairs)
    report = report_of(replace(judged, about=verdict.about | {"full": False}))
    assert [name for name, one in exhibits(report).items() if one.figure] == ["verdict_gate"]
    assert set(report.picture.table["rate"]) == {0.25} and len(report.not_run) > 3
    assert len(report.sections[0].examples.patches) == 4


def test_a_saved_run_has_its_pairs_figures_and_numbers(natural, tmp_path):
    page = save_result(natural, tmp_path).read_text()
    pairs = scit.make_pairs("balls", 32, model=scit.load("tiny-natural"))
    stored = pd.read_parquet(tmp_path / "pairs.parquet").set_index("pair")
    assert list(stored["recipient"]) == [pair.recipient for pair in pairs]
    assert list(stored["answer_counterfactual"]) == [p.candidates["counterfactual"] for p in pairs]
    pd.testing.assert_frame_equal(read_result(tmp_path).pairs, natural.pairs)
    assert scit.read_pairs(tmp_path) == pairs  # with their fields, values and inputs
    figures = sorted(tmp_path.glob("figures/*.pdf"))
    assert len(figures) == page.count("<img") >= 2
    for path in figures:
        assert b"/Type3" not in path.read_bytes() and b"/FontFile2" in path.read_bytes()
        assert all(f'href="figures/{path.stem}{end}"' in page for end in (".pdf", ".csv"))
    numbers = pd.read_csv(tmp_path / "figures" / "verdict_cache.csv").set_index(["patch", "answer"])
    rows, words = natural.rows.query("measure == 'prompt kv'"), describe(Patch(segment="prompt"))
    assert numbers["rate"][words, SCORED] == rows["target_win"].mean()
    assert numbers["rate"][words, WRITTEN] == rows["decoded_win"].mean() < rows["target_win"].mean()


def test_an_example_is_a_hit_just_when_its_answer_is_the_expected_one(natural):
    examples = natural.examples()
    written = examples["patch"].str.endswith(WRITTEN)
    after = examples["after"].where(~written, examples["after"].str.split().str[-1])
    assert ((after == examples["expected"]) == examples["hit"]).all()
    assert 0 < examples["hit"][written].mean() < 1
    own = examples["pair"].map(natural.pairs.set_index("pair")["answer_recipient"])
    assert (examples["before"].str.split().str[-1] == own).sum() == len(examples) - 4 * 32


def test_the_browser_of_a_large_run_keeps_its_rare_failures():
    pairs = pd.DataFrame({"pair": range(20_000), "recipient": "a b", "source": "a c"})
    examples = pairs[["pair"]].assign(patch="p", before="1", after="2", expected="2")
    view = browser(pairs, examples.assign(hit=~pairs["pair"].isin([7_000, 19_999])), ("a", "b"))
    shown = [card.pair for card in view.cards]
    assert len(shown) == MAX_EXAMPLES and shown[-2:] == [7_000, 19_999]
    assert view.patches == [("p", 19_998, 20_000)] and "256 of the 20000" in view.note


def test_an_experiment_of_ones_own_is_in_the_report_after_reading_it_back(tmp_path, no_figures):
    def by_layer(model, pairs):
        return measure(model, pairs, [({"layer": i}, Patch(layers=[i])) for i in range(4)])

    def broken(model, pairs):
        raise RuntimeError("out of luck")

    chart = Chart("My own scan", "How to read it.", "curves", by="layer")
    experiments = [Experiment("mine", by_layer, chart), Experiment("broken", broken, chart)]
    with pytest.warns(RuntimeWarning, match="out of luck"):
        verdict = scit.diagnose(scit.load("tiny-latent-tail"), n=16, experiments=experiments)
    save_result(verdict, tmp_path)
    report = report_of(read_result(tmp_path))
    figure = exhibits(report)["mine"].figure
    assert figure.get_suptitle() == "My own scan" and "out of luck" in report.failed["broken"]
    assert list(figure.axes[0].lines[0].get_ydata()) == [0, 0, 1, 0]


def test_results_and_collecting_need_no_torch():
    code = "import sys, scit.results; assert 'matplotlib' not in sys.modules\n"
    code += "import scit.collect, scit.results.comparison, scit.plots.mechanism\n"
    code += f"scit.results.report.report_of(scit.read_result({str(STORED)!r}))\n"
    code += "assert not {'torch', 'seaborn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
