"""Collecting grids, whose cells are copies of a stored result so that no model is run."""

import base64
import html
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pytest
from notebook_files import write_notebook

import scit
from scit.basics import InputError, data_path, write_text
from scit.collect import check_out, collect, gather
from scit.grid import Grid, plan, read_cells, read_grid, run_grid
from scit.grid.cells import Cell, folder_name, scratch_folder, store, write_manifest
from scit.grid.report import grid_summary, page_table
from scit.results import read_result, write_table
from scit.results.pages import Report
from scit.training.wired import RELAY, mix_chain, wire

STORED = Path(__file__).parent / "fixtures" / "result-v1"


def make_grid(out, cells):
    """File each (axes, fill) as a cell. `fill` writes its results, or is an error, or None."""
    listed = [
        Cell("carrier", axes, axes, {}, str(i), out / "cells" / folder_name(axes, str(i)))
        for i, (axes, _) in enumerate(cells)
    ]
    write_manifest(out, listed, {})
    for cell, (_, fill) in zip(listed, cells, strict=True):
        if fill:
            with scratch_folder(cell) as scratch:
                (scratch / "notebook.ipynb").write_text("{}")
                error = fill if isinstance(fill, str) else fill(scratch)
                store(replace(cell, status="failed" if error else "done", error=error), scratch)


def result(wins=None, without=()):
    """The stored result, with some measures winning on their first pairs only, or left out."""

    def fill(folder):
        shutil.copytree(STORED, folder, dirs_exist_ok=True)
        (folder / "report.html").write_text("")
        rows = read_result(STORED).rows
        for measure, count in (wins or {}).items():
            chosen = rows["measure"] == measure
            for column in ("target_win", "decoded_win"):
                rows.loc[chosen, column] = rows["pair"][chosen] < count
        write_table(rows[~rows["measure"].isin(without)], folder / "scores.parquet")

    return fill


def tables_in(out):
    return {path.name: path.read_bytes() for path in (out / "tables").iterdir()}


def test_every_kind_of_cell_is_shown_as_what_it_is(tmp_path):
    def damaged(folder):
        result()(folder)
        (folder / "scores.parquet").write_text("not parquet")

    attack = '=1+1 "><script>$\\frac{$ #?%'
    fills = [result(), result({"clean": 6}), attack, None, damaged]
    make_grid(tmp_path, [({"model": attack, "seed": i}, fill) for i, fill in enumerate(fills)])
    page = collect(tmp_path, jsonl=True).read_text()
    verdicts = pd.read_csv(tmp_path / "tables" / "verdicts.csv")
    assert list(verdicts)[:5] == ["model", "seed", "status", "segment", "necessity"]
    assert list(verdicts["status"]) == ["active_carrier", "no_call", "failed", "missing", "failed"]
    assert set(verdicts["model"]) == {f"'{attack}"} and verdicts["competence"][1] == 0.25
    for name in ("ledger", "carrier_split", "localization", "controls", "corruption"):
        table = pd.read_csv(tmp_path / "tables" / f"{name}.csv").query("seed > 0")
        assert list(table["call"]) == ["no call: failed gate", "failed", "missing", "failed"]
        assert (tmp_path / "tables" / f"{name}.tex").read_text().endswith("\\end{tabular}}\n")
    links = [link for link in re.findall(r'href="([^"#][^"]*)"', page)]
    assert page.count("<script") == 1 and "2 failed and 1 missing" in page
    assert all((tmp_path / unquote(link)).is_file() for link in links)
    assert sum(link.startswith("notebooks/") for link in links) == 4
    raw = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert len(raw) == 2 * len(read_result(STORED).rows) and raw[0]["model"] == attack


def test_other_thresholds_get_their_own_folder_and_may_need_a_rerun(tmp_path):
    close = {"latent kv": 20, "latent kv+h": 20}
    fills = [result(), result(close), result(close, without=["latent kv+h"])]
    make_grid(tmp_path, [({"seed": seed}, fill) for seed, fill in enumerate(fills)])
    collect(tmp_path)
    before = tables_in(tmp_path)
    report = collect(tmp_path, {"floor": 0.9, "ceiling": None})
    assert report == tmp_path / "thresholds" / "floor=0.9" / "report.html"
    assert tables_in(tmp_path) == before and 'href="../../cells/' in report.read_text()
    strict = pd.read_csv(report.parent / "tables" / "verdicts.csv")
    assert list(strict["status"]) == ["active_carrier", "no_call", "needs rerun"]
    assert strict["lacks"][2] == "latent kv+h" and pd.isna(strict["segment"][2])
    tables = gather(tmp_path).tables
    assert set(tables["verdicts"]["status"]) == {"active_carrier"}
    pooled = tables["pooled_seeds"].set_index("measure").loc["latent kv"]
    assert (pooled["seeds"], pooled["n"], pooled["target_win"]) == (3, 72, 64 / 72)
    audit = tables["threshold_audit"].query("floor == 0.9").iloc[0]
    assert (audit["latent"], audit["no_call"], audit["needs_rerun"]) == (1, 1, 1)
    assert set(tables["windows_pooled"]["n"]) == {72}
    with pytest.raises(InputError, match="must lie below"):
        collect(tmp_path, {"floor": 0.1})


def test_own_tables_are_stacked_and_stale_ones_removed(tmp_path):
    def own(x):
        table = pd.DataFrame({"layers": [f"block {x}"], "square": [x * x]})
        return lambda folder: write_table(
            table, folder / ("verdicts.parquet", "verdicts.jsonl")[x % 2]
        )

    make_grid(tmp_path, [({"layers": [x, 9], "rate": 1e-5}, own(x)) for x in (2, 3)])
    collect(tmp_path)
    assert set(pd.read_csv(tmp_path / "tables" / "verdicts.csv")["status"]) == {"done"}
    assert (tmp_path / "tables" / "cell_verdicts.csv").read_text().splitlines() == [
        "layers,rate,layers_result,square",
        '"[2, 9]",1e-05,block 2,4',
        '"[3, 9]",1e-05,block 3,9',
    ]
    (tmp_path / "tables" / "notes.csv").write_text("mine")
    make_grid(tmp_path, [({}, "broken")])
    collect(tmp_path)
    assert {name.split(".")[0] for name in tables_in(tmp_path)} == {"verdicts", "cells", "notes"}


def test_a_grid_of_an_experiment_draws_its_cells_side_by_side(tmp_path):
    def fill(folder):
        shutil.copy(STORED / "tables" / "windows.parquet", folder)

    make_grid(tmp_path, [({"model": "a"}, fill), ({"model": "b"}, fill), ({"model": "c"}, "broke")])
    page = collect(tmp_path).read_text()
    assert "2 of 3 cells of carrier ran" in page and 'href="figures/windows.pdf"' in page
    image = base64.b64decode(re.findall('base64,([^"]*)', page)[0]).decode()
    assert ">a</text>" in image and ">b</text>" in image


def test_another_commands_report_is_kept(tmp_path):
    with pytest.raises(InputError, match="No grid has run"):
        collect(tmp_path)
    make_grid(tmp_path, [({"seed": 0}, None)])
    scit.save_result(replace(read_result(STORED), tables={}), tmp_path, overwrite=True)
    with pytest.raises(InputError, match="another command's report"):
        collect(tmp_path)
    assert "missing" in collect(tmp_path, overwrite=True).read_text()


@pytest.mark.parametrize("name", ["figures/carrier_map.pdf", "tables/controls.csv", "report.html"])
def test_a_users_file_is_refused_before_the_grid_runs(tmp_path, name):
    write_text("mine", tmp_path / name)
    make_grid(tmp_path, [({"seed": 0}, result())])
    for action in (check_out, collect):
        with pytest.raises(InputError, match="did not write it"):
            action(tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == "mine"


def test_a_users_file_named_like_a_cells_table_is_kept(tmp_path):
    write_text("mine", tmp_path / "tables" / "square.csv")
    make_grid(tmp_path, [({"x": 2}, lambda folder: write_text("y\n4\n", folder / "square.csv"))])
    with pytest.raises(InputError, match="did not write it"):
        collect(tmp_path)
    assert tables_in(tmp_path) == {"square.csv": b"mine"}


def test_tables_collected_by_the_last_release_are_ours_and_keep_their_numbers(tmp_path):
    shutil.copytree(old := STORED.with_name("grid-v1"), tmp_path, dirs_exist_ok=True)
    page = collect(tmp_path).read_text()
    assert "<h1>The latent cache carries the answer in 1 of 2 cells</h1>" in page
    for path in old.glob("tables/*.csv"):
        before, after = pd.read_csv(path), pd.read_csv(tmp_path / "tables" / path.name)
        assert list(after)[: before.shape[1]] == list(before), path.name
        kept = before.filter(regex="^(?!call|no_call_reason|borderline|lacks)")
        pd.testing.assert_frame_equal(after[list(kept)], kept, obj=path.name)
    typeset = (tmp_path / "tables" / "carrier_split.tex").read_text()
    assert (
        r"{\scriptsize [0.81, 1.00]}" in typeset
        and "hash" not in tables_in(tmp_path)["verdicts.tex"].decode()
    )


def test_a_page_says_what_was_planted_and_that_tasks_differ(tmp_path):
    def on_coins(folder):
        result()(folder)
        record = folder / "verdict.json"
        record.write_text(record.read_text().replace('"task": "balls"', '"task": "coins"'))

    make_grid(tmp_path, [({"setting": "a"}, result()), ({"setting": "b"}, on_coins)])
    page = collect(tmp_path).read_text()
    assert "The tasks differ, and some may be harder: balls, coins." in page
    assert "2 cells used a model with a planted carrier: tiny-latent-tail." in page
    cells = pd.read_csv(tmp_path / "tables" / "cells.csv")
    assert list(cells["task"]) == ["balls", "coins"]
    assert set(cells["planted"]) == {read_result(STORED).about["model"]["planted"]}


def words(text):
    return re.findall(r"[a-z]+|\d+", html.unescape(re.sub("<[^>]*>", " ", text)).lower())


def test_a_download_holds_the_table_that_the_page_shows(tmp_path):
    make_grid(tmp_path, [({"seed": 0}, result()), ({"seed": 1}, result({"clean": 6}))])
    page = re.sub(r"<a [^>]*>[^<]*</a>", "", collect(tmp_path).read_text())
    shown = [words(table) for table in re.findall("<table.*?</table>", page, flags=re.DOTALL)]
    downloads = sorted(tmp_path.glob("tables/*.md"))
    assert len(downloads) > 10
    assert [path.name for path in downloads if words(path.read_text()) not in shown] == []


def test_the_finding_names_the_axis_that_the_call_follows(tmp_path):
    fills = {"able": result(), "unable": result({"clean": 6})}
    cells = [({"seed": seed, "model": name}, fills[name]) for seed in (0, 1) for name in fills]
    make_grid(tmp_path, cells)
    said = " ".join(one.text for one in grid_summary(gather(tmp_path).entries, {}).findings())
    assert (
        "follows the model, whatever the seed" in said
        and "unable → no call: failed gate (2" in said
    )
    make_grid(tmp_path / "mixed", [*cells[:3], (cells[3][0], fills["able"])])
    assert "follows" not in str(grid_summary(gather(tmp_path / "mixed").entries, {}).answer)


def test_usage_traces_and_solved_verdicts_are_collected(tmp_path, monkeypatch):
    monkeypatch.setattr("scit.results.report.report_of", lambda one: Report("", one.summary()))
    model = scit.load("tiny-latent-tail")
    used = scit.usage(model, "balls", n=32, steps=False)
    traced = scit.trace(wire(RELAY), mix_chain, n=32, details=False)
    solved = scit.diagnose(model, "balls", n=16, solved=True)

    def saved(one):
        return lambda folder: scit.save_result(one, folder) and None

    make_grid(tmp_path, [({"ask": one.kind}, saved(one)) for one in (used, traced, solved)])
    page, tables = collect(tmp_path).read_text(), gather(tmp_path).tables
    assert tables["usage"]["call"][0] == used.line()["call"]
    assert tables["usage"]["accuracy"][0] == used.table["rate"][0]
    assert tables["trace"]["call"][1] == traced.line()["call"]
    assert list(tables["sites"]["rate"].dropna()) == list(traced.table["rate"].dropna())
    assert tables["verdicts"]["kept"][2] == 16 and "1 cell ran only on pairs" in page
    assert "pairs" not in tables and not any(name.startswith("figures") for name in tables)
    for cell, one in zip(read_cells(tmp_path), (used, traced, solved), strict=True):
        assert repr(read_result(cell.folder)) == repr(one)
        scit.save_result(one, again := tmp_path / one.kind)
        scit.save_result(read_result(again), again)  # The same result may be saved twice.
    lower = {name: table.assign(rate=0.0) for name, table in used.tables.items()}
    for other, reason in (
        (replace(used, tables=lower), "other scores"),
        (traced, "another command"),
    ):
        with pytest.raises(InputError, match=reason):
            scit.save_result(other, tmp_path / "usage")
    scit.save_result(traced, tmp_path / "usage", overwrite=True)
    assert not [*tmp_path.glob("usage/usage.json"), *tmp_path.glob("usage/tables/replacements.*")]
    make_grid(tmp_path / "one kind", [({"seed": seed}, saved(used)) for seed in (0, 1)])
    assert f"<h1>{used.headline} (2 of 2 cells)" in collect(tmp_path / "one kind").read_text()
    assert "No latents" in (tmp_path / "one kind" / "summary.tex").read_text()


def test_a_cell_that_saves_several_results_has_a_row_for_each(tmp_path):
    def fill(folder):
        for updates in (400, 50):
            for kind in ("usage", "verdict"):
                stored = STORED.with_name("format-2") / kind
                shutil.copytree(stored, folder / f"updates={updates}" / kind)
        write_text("loss\n1.5\n", folder / "log.csv")

    make_grid(tmp_path, [({"seed": 0}, fill), ({"seed": 1}, fill), ({"seed": 2}, "broke")])
    page, tables = collect(tmp_path, jsonl=True).read_text(), gather(tmp_path).tables
    assert list(tables["usage"]["call"]) == ["needs recurrence"] * 4 + ["failed"]
    assert list(tables["usage"]["updates"].fillna(0)) == [50, 400, 50, 400, 0]
    assert tables["verdicts"]["call"].notna().all() and "One row for each result" in page
    assert set(tables["counts"]["updates"]) == {50, 400} and list(tables["log"]) == ["seed", "loss"]
    assert set(tables["pooled_seeds"]["seeds"]) == {2}
    shown = pd.read_csv(tmp_path / "tables" / "cells.csv")
    assert shown["cell"][0] == "seed 0, updates 50, usage" and shown["cell"][0] in page


def test_the_interval_over_seeds_stands_beside_their_mean(tmp_path):
    fills = [result({"latent kv": wins}) for wins in (20, 22, 24)]
    make_grid(tmp_path, [({"seed": seed}, fill) for seed, fill in enumerate(fills)])
    found = gather(tmp_path)
    shown = page_table("pooled_seeds", found.tables["pooled_seeds"], found.entries)
    row = shown.set_index("measure").loc["latent kv"]
    assert row["seed_mean"] == "0.92\N{NO-BREAK SPACE}[0.71, 1.00]" and row["seed_max"] == 1


COPY = f"""
shutil.copytree({str(STORED)!r}, out, dirs_exist_ok=True)
Path(out, "mine.csv").write_text(f"square\\n{{seed * seed}}\\n")
if seed == 3 and Path("hold").exists():
    Path("held").touch()
    time.sleep(600)
"""
RUN = "import scit.grid as g; g.run_grid(g.Grid('own.ipynb', axes={'seed': [2, 3]}), 'killed', 1)"


def test_a_killed_grid_gives_the_same_tables_after_a_rerun(tmp_path):
    imports = "import shutil, time\nfrom pathlib import Path"
    write_notebook(tmp_path / "own.ipynb", "seed = 0\nout = '.'", COPY, imports=imports)
    grid = Grid("own.ipynb", axes={"seed": [2, 3]}, folder=tmp_path)
    (tmp_path / "hold").touch()
    with subprocess.Popen([sys.executable, "-c", RUN], cwd=tmp_path) as run:
        while not (tmp_path / "held").exists():
            assert run.poll() is None
            time.sleep(0.05)
        os.kill(run.pid, signal.SIGKILL)
    (tmp_path / "hold").unlink()
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    assert list(gather(killed).tables["verdicts"]["status"]) == ["active_carrier", "missing"]
    for out in (killed, whole):
        run_grid(grid, out)
        collect(out)
    assert tables_in(killed) == tables_in(whole) and len(read_cells(killed)) == 2
    assert list(pd.read_csv(killed / "tables" / "mine.csv")["square"]) == [4, 9]


BUNDLED = sorted(path.stem for path in data_path("grids").glob("*.yaml"))


@pytest.mark.parametrize("name", BUNDLED)
def test_bundled_grids_pass_the_checks(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained_first = tmp_path / "outputs" / "models" / "simcot-gpt2-arithmetic"
    shutil.copytree(data_path("models", "tiny-natural"), trained_first)
    (tmp_path / "test.jsonl").write_text('{"question": "What is 1 + 1?", "answer": "#### 2"}')
    cells = plan(read_grid(data_path("grids", f"{name}.yaml")), tmp_path)
    assert len({cell.identity for cell in cells}) == len(cells) >= 1
