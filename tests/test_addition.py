"""The convergence study, against an ordinary PyTorch network and end to end in miniature."""

import re
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

from scit.addition import protocol as protocol_module
from scit.addition import runs as runs_module
from scit.addition.analysis import carry_summary, core_summary, estimate, lookahead_summary
from scit.addition.cell import cell_runs
from scit.addition.domain import SUMS, search_partitions
from scit.addition.extractors import extract
from scit.addition.models import Transformers
from scit.addition.protocol import MINIATURE, ORIGINAL, load_protocol
from scit.addition.report import study_report
from scit.addition.runs import initial, on_every_core, stored
from scit.addition.signatures import signature
from scit.addition.study import run_convergence, run_in_process, study_version, write_study
from scit.addition.training import dropout_masks, train
from scit.basics import InputError, data_path
from scit.results.pages import render_page
from scit.stats import gram_cka, linear_cka

ROOT = Path(__file__).parents[1]
plain = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "addition.py")))
PROTOCOL = load_protocol()
SEEN, PROBES = (np.array(PROTOCOL.partitions[0][name]) for name in ("train_a", "test"))


def fit(model, epochs, learning_rate=3e-4):
    protocol = load_protocol({"epochs": epochs})
    train(model, SEEN[None], SUMS[SEEN[None]], [7], learning_rate, protocol)
    return model


def test_the_locked_partitions_are_the_result_of_the_search():
    assert PROTOCOL.partitions == search_partitions()
    for split in PROTOCOL.partitions:
        assert [len(ids) for ids in split.values()] == [96, 96, 64]
        assert sorted(sum(split.values(), [])) == list(range(256))


def test_an_edited_protocol_is_refused_but_new_line_endings_are_not(tmp_path, monkeypatch):
    shutil.copytree(data_path("addition"), tmp_path / "addition")
    monkeypatch.setattr(protocol_module, "data_path", tmp_path.joinpath)
    file = tmp_path / "addition" / "protocol.yaml"
    file.write_text(file.read_text(), newline="\r\n")
    assert load_protocol() == PROTOCOL
    file.write_text(file.read_text().replace("epochs: 500", "epochs: 400"))
    with pytest.raises(InputError, match="not the locked file"):
        load_protocol()


def test_training_takes_the_same_steps_as_an_ordinary_network():
    """With the same dropout masks, in double precision, the two agree to rounding."""

    class Replay(torch.nn.Module):
        def forward(self, x):
            return x * next(masks) if self.training else x

    stream = dropout_masks([7], 8 * 5 * 96 * 128, 0.05, torch.zeros(1).double())
    masks = (mask.transpose(0, 1) for step in stream for mask in step.view(8, 5, 96, 128))
    model = Transformers([0], PROTOCOL).double()
    reference = plain.plain_copy(model)
    for block in reference.blocks:
        block.attention_dropout = block.mlp_dropout = Replay()
    plain.plain_train(reference, *(part.double() for part in plain.plain_data(SEEN)), 4)
    inputs = plain.plain_data(PROBES)[0].double()
    before = model(PROBES[None])[0].detach()
    after = fit(model, 4)(PROBES[None])[0]
    assert (after - reference(inputs)).abs().max() < 1e-8 < 0.01 < (after - before).abs().max()


def test_single_precision_gradients_match_an_ordinary_network():
    model = Transformers([0], PROTOCOL)
    reference, (inputs, targets) = plain.plain_copy(model), plain.plain_data(SEEN)
    for logits in (model(SEEN[None])[0], reference(inputs)):
        torch.nn.functional.binary_cross_entropy_with_logits(logits, targets).backward()
    for weight in model.parameters():
        weight.data = weight.grad
    for ours, theirs in zip(
        plain.plain_copy(model).parameters(), reference.parameters(), strict=True
    ):
        assert torch.allclose(ours, theirs.grad, atol=1e-6)


def test_the_fast_signature_of_a_trained_adder_equals_rerunning_everything():
    """All 8,960 columns on one example, and a column in five on examples that share prefixes."""
    model = fit(Transformers([0], PROTOCOL), 80, 1e-3)
    for probes, every in ((np.array([0x5B]), 1), (np.array([0x00, 0x80, 0x44, 0xC4, 0x7F]), 5)):
        slow = plain.plain_signature(plain.plain_copy(model), plain.plain_data(probes)[0], every)
        fast = signature(model, probes)[0]
        assert fast.shape == (5 * len(probes), 8960)
        assert (fast[:, ::every] - slow).abs().max() < 1e-4 and slow.abs().max() > 0.05


@pytest.mark.parametrize("extractor", ["paper", "row_scaled"])
@pytest.mark.parametrize("threshold", [0.0, 0.01])
def test_gram_matrices_give_the_cka_of_the_written_definition(extractor, threshold):
    def by_hand(effects):
        x = effects.flatten(1).double().numpy()
        x = x[:, np.abs(x).mean(0) > threshold]
        if extractor == "row_scaled":
            x = x / np.linalg.norm(x, axis=1, keepdims=True)
        x = x / np.linalg.norm(x, axis=0)
        design = [[*np.eye(5)[bit], 2 * SUMS[p, bit] - 1] for p in PROBES for bit in range(5)]
        return x - design @ np.linalg.lstsq(design, x)[0]

    pair = signature(Transformers([0, 1], load_protocol(MINIATURE)), PROBES).view(2, 320, 8, -1)
    grams = [extract(effects, SUMS[PROBES], extractor, threshold).sum(0) for effects in pair]
    assert gram_cka(*grams) == pytest.approx(linear_cka(*map(by_hand, pair)), abs=1e-5)


def test_roles_share_exactly_what_their_condition_names(tmp_path):
    protocol = load_protocol(MINIATURE)
    named = {run.name: run for run in cell_runs(tmp_path, protocol, 3, 2, primary_only=True)}
    for condition, roles in list(protocol.conditions.items())[:10]:
        first, second = (named[role] for role in roles)
        shared = len(set(first.problems()) & set(second.problems()))
        assert shared == (96 if condition.startswith("same_data") else 0)
        assert torch.equal(*initial([first, second]).position) == condition.endswith("same_init")
    functions = [named[f"random_function_{side}"].answers() for side in "ab"]
    assert np.array_equal(*functions)


def test_each_network_gets_one_core_and_the_setting_is_restored():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert on_every_core(lambda _: torch.get_num_threads(), range(4), "test") == [1] * 4
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """One whole cell in miniature."""
    out = tmp_path_factory.mktemp("whole")
    return out, run_in_process(out, 1, 1, amendments=MINIATURE)


def test_a_whole_cell_has_every_analysis_and_records_its_hashes(whole):
    out, tables = whole
    assert tables["runs"].groupby("architecture").size().to_dict() == {"gru": 16, "transformer": 17}
    assert set(tables["pairs"].condition) == {*PROTOCOL.conditions, "random_subspace"}
    assert len(tables["cores"]) == 14 and len(tables["substitutions"]) == 2 * 4 * 9
    assert len(tables["lookaheads"]) == 4 * 3 * 2
    written = pd.read_csv(out / "tables" / "pairs.csv")
    for name, value in load_protocol(MINIATURE).hashes().items():
        assert set(written[name]) == {value}
    assert tables["paper"].set_index("key")["mean"]["trained"] == 14
    page = (out / "report.html").read_text("utf-8")
    assert "In no cell did" in page and not re.search(r">\s*nan\b|https?:", page)


def test_the_report_keeps_text_as_text(whole):
    protocol = load_protocol(MINIATURE | {"definitions": {"<b>name": "<script>alert(1)</script>"}})
    page = render_page(study_report(whole[1], protocol))
    assert "&lt;script&gt;alert" in page and "<script>alert" not in page and "<b>name" not in page


def test_cells_of_another_protocol_are_not_pooled(whole, tmp_path):
    with pytest.raises(InputError, match="another protocol_hash"):
        write_study(list(whole[0].glob("adders/*/seed=*")), tmp_path, PROTOCOL)


def test_the_grid_route_gives_the_same_pairs_and_keeps_finished_cells(whole, tmp_path):
    pairs = run_convergence(tmp_path, 1, 1, primary_only=True, amendments=MINIATURE)["pairs"]
    expected = whole[1]["pairs"].set_index("condition").cka[pairs.condition]
    assert len(pairs) == 11 and np.allclose(pairs.cka, expected, atol=1e-6)
    (table,) = tmp_path.glob("cells/*/runs.csv")
    written = table.stat().st_mtime_ns
    run_convergence(tmp_path, 1, 1, primary_only=True, amendments=MINIATURE)
    assert table.stat().st_mtime_ns == written and (tmp_path / "report.html").exists()


def test_an_interrupted_cell_trains_only_what_is_missing(tmp_path, monkeypatch):
    runs = cell_runs(tmp_path, load_protocol(MINIATURE), 0, 0, primary_only=True)[:3]
    runs_module.train_runs(runs)
    weights, calls = stored(runs).position, []
    runs[1].path("models").unlink()
    monkeypatch.setattr(runs_module, "train", lambda *given: calls.append(train(*given)))
    runs_module.train_runs(runs)
    assert len(calls) == 1 and torch.equal(stored(runs).position, weights)


@pytest.mark.parametrize("route", [run_convergence, run_in_process])
def test_mistakes_are_refused_before_any_training(route, tmp_path):
    for options, message in (
        ({"seeds": 0}, "seeds must be from 1"),
        ({"partitions": 11}, "partitions must be from 1 to 10"),
        ({"amendments": {"epoch": 3}}, "no `epoch`"),
    ):
        with pytest.raises(InputError, match=message):
            route(tmp_path, **options)
    for name in ("report.html", "tables/pairs.csv"):
        (mine := tmp_path / name.replace("/", "-") / name).parent.mkdir(parents=True)
        mine.write_text("mine")
        with pytest.raises(InputError, match="scit did not write it"):
            route(tmp_path / name.replace("/", "-"), overwrite=True)
        assert mine.read_text() == "mine"


def test_a_study_of_the_first_release_is_resumed_under_its_own_protocol(tmp_path, monkeypatch):
    """The fixture was made by scit 0.1.0. Nothing may be trained, and its numbers must stand."""
    shutil.copytree(ROOT / "tests" / "fixtures" / "convergence-v1", tmp_path, dirs_exist_ok=True)
    before = pd.read_csv(tmp_path / "tables" / "pairs.csv")
    monkeypatch.setattr(runs_module, "train", None)
    monkeypatch.setitem(sys.modules, "papermill", None)
    first = {name: value for name, value in MINIATURE.items() if name not in ORIGINAL}
    after = run_in_process(tmp_path, 1, 1, primary_only=True, amendments=first)["pairs"]
    pd.testing.assert_frame_equal(after, before)
    assert study_version(load_protocol(ORIGINAL)) == "f33f86eee006" != study_version(PROTOCOL)


def cells(**columns):
    """A table whose rows are given column by column, for seed 0."""
    return pd.DataFrame({"seed": 0, **columns})


def test_cores_are_averaged_within_a_cell_over_the_transformers_that_pass():
    roles = {"partition": [0, 0, 0, 0, 1, 1], "role": [*"abxrab"]}
    tasks = ["addition", "addition", "xor", "random_function", "addition", "addition"]
    cores = cells(**roles, task=tasks, core_kept=[1.0, 0.8, 0.3, 0.1, 0.5, 0.0])
    transformers = cells(**roles, architecture="transformer", passed=[True] * 5 + [False])
    runs = pd.concat([transformers, transformers.assign(architecture="gru", passed=True)])
    found = core_summary(cores, runs, PROTOCOL).set_index("task")
    expected = {"addition_and_xor": (0.7 + 0.5) / 2, "addition": (0.9 + 0.5) / 2}
    assert found["mean"].to_dict() == pytest.approx(expected | {"xor": 0.3, "random_function": 0.1})
    assert list(found.cells) == [2, 2, 1, 1] and set(found.measure) == {"core_kept"}
    students = scipy.stats.ttest_1samp([0.5, 0.9], 0).confidence_interval()
    assert found.loc["addition", ["low", "high"]].tolist() == pytest.approx(list(students))


def test_a_transplant_is_gated_on_its_donor_and_its_host():
    passed = [True, True, True, False, False, True]
    runs = cells(partition=[0, 0, 1, 1, 2, 2], role=[*"hd"] * 3, passed=passed, architecture="gru")
    runs = pd.concat([runs, runs.assign(architecture="transformer", passed=True)])
    labels = {"architecture": "gru", "site": "hidden", "test": "transplant", "source": "adder"}
    scores = cells(partition=[0, 0, 1, 1, 2, 2], position=[1, 4] * 3, role="d", host="h", **labels)
    scores["interchange"], scores["rippled"] = [0.6, 1, 0.2, 0.4, 0.1, 0.7], [0.3, np.nan] * 3
    found = carry_summary(scores, runs, PROTOCOL).set_index(["population", "measure", "position"])
    assert found["mean"].to_dict() == pytest.approx(
        {("gated", "interchange", k): v for k, v in {"all": 0.8, "1": 0.6, "4": 1}.items()}
        | {("all_runs", "interchange", k): v for k, v in {"all": 0.5, "1": 0.3, "4": 0.7}.items()}
        | {(name, "rippled", k): 0.3 for name in ("gated", "all_runs") for k in ("all", "1")}
    )
    assert found.cells.groupby("population").unique().map(list).to_dict() == {
        "gated": [1],
        "all_runs": [3],
    }


def test_the_lookahead_counts_only_networks_that_pass():
    runs = cells(
        partition=[0, 1, 2], role="a", architecture="transformer", passed=[True, True, False]
    )
    labels = {"role": "a", "site": "s", "position": 0, "variable": "both", "slot": "learnt"}
    found = lookahead_summary(
        cells(partition=[0, 1, 2], **labels, later=[1, 0.5, 0]), runs, PROTOCOL
    )
    assert set(found["mean"]) == {0.75} and set(found.cells) == {2}


@pytest.mark.parametrize("seeds, partitions", [(2, 10), (20, 10), (2, 2), (2, 1)])
def test_intervals_over_cells_are_as_wide_as_students(seeds, partitions):
    rng, protocol = np.random.default_rng(0), load_protocol({"resamples": 4000})
    values = rng.normal(np.linspace(-3, 3, partitions), size=(seeds, partitions))
    index = pd.MultiIndex.from_product(
        [range(seeds), range(partitions)], names=["seed", "partition"]
    )
    found = estimate(pd.Series(values.ravel(), index), protocol)
    error = np.sqrt(values.var(0, ddof=1).mean() / values.size)
    exact = 2 * scipy.stats.t.ppf(0.975, values.size - partitions) * error
    tolerance = 0.35 if partitions == 2 else 0.06  # four cells resample to only four means
    assert found["high"] - found["low"] == pytest.approx(exact, rel=tolerance)
