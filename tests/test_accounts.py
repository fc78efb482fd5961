"""A result that is made of parts: saving it, reading it, comparing it and collecting it."""

import shutil
from dataclasses import replace

import pandas as pd
import pytest
from test_collect import make_grid
from test_latex import typeset

import scit
from scit.basics import InputError, write_text
from scit.collect import collect, gather
from scit.results import check_out

PARTS = ["usage", "routes", "verdict", "trace"]


@pytest.fixture(scope="module", autouse=True)
def unrendered():
    """Figures are laid out but not rendered, which takes most of a save's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "scit.results.pages.figure_files", lambda _, kinds: dict.fromkeys(kinds, b"x")
        )
        yield


@pytest.fixture(scope="module")
def told():
    names = ("tiny-latent-tail", "tiny-prompt-prefix")
    return [scit.explain(scit.load(name), "balls", n=24, quick=True) for name in names]


@pytest.fixture(scope="module")
def saved(told, tmp_path_factory):
    return scit.save_result(told[0], tmp_path_factory.mktemp("saved")).parent


def test_an_explanation_comes_back_whole(told, saved):
    again = scit.read_result(saved)
    assert list(again.parts()) == PARTS and repr(again) == repr(told[0])
    for name, part in told[0].parts().items():
        pd.testing.assert_frame_equal(again.parts()[name].rows, part.rows)
        assert f'href="{name}/report.html"' in (saved / "report.html").read_text()
        assert 'href="../report.html"' in (saved / name / "report.html").read_text()
    numbers = pd.read_csv(saved / "figures" / "explain.csv").set_index("measure")["rate"]
    moved = told[0].verdict.rows.query("measure == 'latent kv'")["target_win"].mean()
    assert numbers["Latent cache"] == moved and numbers["Accuracy"] == told[0].accuracy["rate"]


def test_a_part_of_another_run_is_never_taken_for_its_own(told, saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    check_out(tmp_path, told[0].about, kind="explain")
    scit.save_result(told[1].usage, tmp_path / "usage", overwrite=True)
    with pytest.raises(InputError, match="now holds another run"):
        scit.read_result(tmp_path)
    with pytest.raises(InputError, match="usage holds a result with model"):  # before any work
        check_out(tmp_path, told[0].about, kind="explain")


def test_a_part_is_dropped_only_on_request_and_a_users_file_never(told, saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    write_text("mine", tmp_path / "trace" / "notes.txt")
    fewer = replace(told[0], trace=None, reasons={"trace": "Not asked."})
    with pytest.raises(InputError, match="the part trace, which this one lacks"):
        scit.save_result(fewer, tmp_path)
    assert "Not asked." in scit.save_result(fewer, tmp_path, overwrite=True).read_text()
    assert [path.name for path in (tmp_path / "trace").iterdir()] == ["notes.txt"]
    assert scit.read_result(tmp_path).trace is None


def test_accounts_are_compared_part_by_part(told, saved, tmp_path):
    found = scit.compare([saved, told[1]], names=["a", "b"])
    assert [call.split()[0] for call in found.accounts["Verdict"]] == ["latent", "prompt"]
    gaps = found.numbers.query("minus == 'a'").set_index("measure")
    assert gaps["paired"]["A via latents"] and gaps["high"]["A via latents"] < -0.5
    page = found.save(tmp_path).read_text()
    assert all(one.headline in page for one in told)
    if shutil.which("pdflatex"):
        assert "Overfull" not in typeset(
            [tmp_path / "comparison.tex", saved / "explain.tex"], tmp_path
        )


def test_a_grid_of_explanations_fills_each_questions_table(told, saved, tmp_path):
    def fill(folder):
        for updates in (10, 20):
            shutil.copytree(saved, folder / f"updates={updates}")

    make_grid(tmp_path, [({"seed": 0}, fill)])
    assert "updates%3D20/report.html" in collect(tmp_path, jsonl=True).read_text()
    tables = gather(tmp_path).tables
    for name in ("explain", "usage", "route_calls", "carrier_split", "trace", "ledger"):
        assert list(tables[name]["updates"]) == [10, 20], name
    assert set(tables["route_calls"]["call"]) == {told[0].routes.line()["call"]}
    assert set(tables["rates"]["kind"]) == set(PARTS) and "usage_replacements" in tables
    assert set(pd.read_json(tmp_path / "rows.jsonl", lines=True)["question"]) == set(PARTS)
