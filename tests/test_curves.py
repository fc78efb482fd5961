"""Curves over training. The "checkpoints" are two models whose routes were planted."""

import shutil

import pandas as pd
import pytest
from test_collect import make_grid

import scit
from scit import InputError
from scit.collect import collect
from scit.grid.curves import curve_table, milestone_table, milestones_in_words, read_run
from scit.results.pages import Report

MODELS = {"prompt": "tiny-prompt-prefix", "latents": "tiny-latent-tail"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with each model's usage and routes."""
    folder = tmp_path_factory.mktemp("saved")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("scit.results.report.report_of", lambda one: Report("", one.summary()))
        for carrier, name in MODELS.items():
            model = scit.load(name)
            used = scit.usage(model, "balls", n=48, steps=False)
            scit.save_result(used, folder / carrier / "usage")
            scit.save_result(scit.routes(model, "balls", n=48), folder / carrier / "routes")
    return folder


def run_of(saved, *carriers):
    def fill(folder):
        for number, carrier in enumerate(carriers, start=1):
            shutil.copytree(saved / carrier, folder / f"updates={50 * number}")

    return fill


def test_a_grids_page_opens_with_when_each_runs_route_moved(saved, tmp_path):
    runs = [run_of(saved, "latents", "prompt", "latents"), run_of(saved, "latents", "prompt"), "no"]
    make_grid(tmp_path, [({"seed": seed}, fill) for seed, fill in enumerate(runs)])
    page = collect(tmp_path).read_text()
    assert "whole route in 1 of 2 runs</h1>" in page and "1 failed" in page
    assert (tmp_path / "figures" / "over_training.pdf").is_file()
    milestones = pd.read_csv(tmp_path / "tables" / "milestones.csv").fillna(0)
    assert milestones["solves"].tolist() == [50, 50]
    assert milestones["route_in_latents"].tolist() == [150, 0]
    shown = (tmp_path / "tables" / "milestones.md").read_text().splitlines()[-1]
    assert shown.endswith("| not found | not measured |")
    direct = pd.read_csv(tmp_path / "tables" / "curves.csv").query("measure == 'direct'")
    assert direct["updates"].tolist() == [50, 100, 150, 50, 100]
    assert direct["value"].tolist() == pytest.approx([0, 1, 0, 0, 1], abs=0.15)


def test_runs_of_a_loop_of_ones_own_are_kept_apart(saved, tmp_path):
    run_of(saved, "prompt", "latents")(tmp_path / "mine")
    run_of(saved, "prompt", "prompt")(tmp_path / "baseline")
    entries = read_run(str(tmp_path))
    moved = milestone_table(entries).set_index("result")["route_in_latents"]
    assert moved.fillna(0).to_dict() == {"mine": 100, "baseline": 0}
    assert set(milestones_in_words(entries)["run"]) == {"mine", "baseline"}
    assert len(curve_table(entries).query("panel == 'accuracy'")) == 4
    with pytest.raises(InputError, match="named like updates=100"):
        read_run(saved)
