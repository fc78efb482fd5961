"""What earlier releases stored still opens whole.

`fixtures/format-2` was written by the commands of commit bb2a6da, and `then.json` is what that
commit read back. Pages, figures and executed notebooks are left out, to keep it small.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import scit
from scit.basics import own_files, write_text
from scit.collect import collect
from scit.results import check_out, kind_in

FIXTURES = Path(__file__).parent / "fixtures"
STORED = FIXTURES / "format-2"
THEN = json.loads((STORED / "then.json").read_text())
RESULTS = ["verdict", "solved", "full", "usage", "trace"]
WORDS = ("headline", "explanation", "files", "tables")  # made afresh on saving


def holds(now, then):
    """Whether `now` has all that `then` had. Mappings may have gained keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize(
    "folder",
    [*(STORED / name for name in RESULTS), FIXTURES / "result-v1", *FIXTURES.glob("grid-v1/*/m*")],
    ids=lambda folder: folder.name,
)
def test_every_stored_field_comes_back(folder):
    then = json.loads((folder / f"{kind_in(folder)}.json").read_text())
    now = json.loads(json.dumps(scit.read_result(folder).to_dict()))
    lost = [key for key in then if key not in WORDS and not holds(now.get(key), then[key])]
    assert not lost


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_keeps_its_tables_and_rates_and_is_drawn_again(name, tmp_path):
    result, then = scit.read_result(STORED / name), THEN[name]
    frames = {"rows": result.rows, "pairs": result.pairs, **result.tables}
    shapes = {"rows": then["rows"], "pairs": then["pairs"], **then["tables"]}
    for table, (length, width) in shapes.items():
        assert len(frames[table]) == length and frames[table].shape[1] >= width, table
    rates = scit.compare([result]).numbers.set_index("measure")
    for measure, *numbers in then["rates"]:
        assert list(rates.loc[measure, ["n", "value", "low", "high"]]) == pytest.approx(numbers)
    shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
    page = scit.save_result(result, tmp_path).read_text()
    assert page.count("<img") >= 2 and 'class="example"' in page and "is not drawn" not in page
    assert repr(scit.read_result(tmp_path)) == repr(result)
    for path in [*tmp_path.glob("tables/*"), *tmp_path.glob("figures/*")]:
        mine = tmp_path / "mine" / path.stem / path.suffix[1:]
        write_text("mine", mine / path.relative_to(tmp_path))
        with pytest.raises(scit.InputError, match="is in the way"):  # before any work
            check_out(mine, result.about, kind=result.kind)


def test_a_comparison_keeps_its_numbers():
    then = pd.read_csv(STORED / "comparison" / "comparison.csv", keep_default_na=False)
    now = scit.compare([STORED / name for name in RESULTS[:3]], names=["a", "b", "c"]).numbers
    both = then.merge(now, "left", ["result", "minus", "measure"], suffixes=("", "_now"))
    for column in ("n", "value", "low", "high", "paired"):
        assert list(both[f"{column}_now"]) == pytest.approx(list(both[column])), column


def test_a_grid_is_collected_again_with_the_same_numbers(tmp_path):
    shutil.copytree(STORED / "grid", tmp_path, dirs_exist_ok=True)
    assert "The prompt cache carries the answer in 2 of 2 cells" in collect(tmp_path).read_text()
    for path in (STORED / "grid" / "tables").iterdir():
        then, now = pd.read_csv(path), pd.read_csv(tmp_path / "tables" / path.name)
        pd.testing.assert_frame_equal(now[list(then)], then, obj=path.name)


def test_an_accuracy_folder_agrees_with_its_replies_and_is_still_ours():
    folder = STORED / "accuracy"
    replies = pd.read_json(folder / "answers.jsonl", lines=True)
    then = pd.read_csv(folder / "accuracy.csv")
    now = scit.accuracy.accuracy(replies)[list(then)]
    pd.testing.assert_frame_equal(now, then, check_dtype=False)
    assert set(own_files(folder)) == {"accuracy.json", "accuracy.csv", "answers.jsonl"}


def test_a_checkpoint_computes_what_it_did():
    model, then = scit.load(STORED / "checkpoint", device="cpu"), THEN["checkpoint"]
    assert holds(model.describe(), then["about"])
    weights = [*model.lm.parameters(), *model.projection.parameters()]
    assert [w.abs().sum().item() for w in weights] == pytest.approx(then["weights"], abs=1e-3)
    engine = scit.Engine(model)
    assert engine.answer(then["questions"]) == then["answers"]
    streams = engine.record(then["questions"][:1], what=("residuals",))["residuals"].values
    assert list(streams[0, -1, -1]) == pytest.approx(then["last_residual"], abs=1e-3)


@pytest.mark.parametrize("folder", [STORED / "verdict", STORED / "solved", FIXTURES / "result-v1"])
def test_an_old_verdict_says_that_its_oracle_changed_c_too(folder):
    verdict = scit.read_result(folder)
    assert verdict.about["oracle"] == {"changed": ["A", "C"], "unchanged": ["B"]}
    first = verdict.summary().answer[0].text
    assert "changes A and C and leaves B alone" in first and "earlier versions" in first
