"""Comparing results, against counts made by hand from their rows."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import scit
from scit.basics import InputError
from scit.collect import compare
from scit.questions.verdicts import ACCURACY, GAP, LATENT, PROMPT
from scit.stats import difference_interval

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def runs():
    """Verdicts of two models on the same pairs, in opposite orders, and one on other pairs."""
    natural, planted = scit.load("tiny-natural"), scit.load("tiny-prompt-prefix")
    pairs = scit.make_pairs("balls", 48, model=natural)
    other = scit.diagnose(planted, "balls", n=24, seed=5)
    return scit.diagnose(natural, pairs), scit.diagnose(planted, pairs[::-1]), other


def moved(verdict, measure):
    """Whether the patch moved the answer, by the recipient's text."""
    rows = verdict.rows[verdict.rows["measure"] == measure].merge(verdict.pairs, on="pair")
    return rows.set_index("recipient")["target_win"].astype(int).sort_index()


def test_differences_are_paired_by_text_and_not_by_position(runs):
    numbers = compare(runs[:2]).numbers.set_index(["result", "minus", "measure"])
    first, second = (moved(verdict, "prompt kv") for verdict in runs[:2])
    gap = numbers.loc["tiny-prompt-prefix", "tiny-natural", PROMPT]
    assert (gap["paired"], gap["n"], gap["value"]) == (True, 48, (second - first).mean())
    assert (gap["low"], gap["high"]) == pytest.approx(difference_interval(second, first))
    within = numbers.loc["tiny-natural", "", GAP]
    assert within["value"] == pytest.approx((moved(runs[0], "latent kv") - first).mean())


def test_the_same_outcomes_in_another_order_differ_in_no_pair(runs):
    rows, pairs = (table.assign(pair=47 - table["pair"]) for table in (runs[0].rows, runs[0].pairs))
    gaps = compare([runs[0], replace(runs[0], rows=rows, pairs=pairs)]).numbers.query("minus != ''")
    assert set(gaps["value"]) == {0} and gaps["high"].nunique() == 1


def test_other_pairs_give_an_unpaired_difference_that_says_so(runs):
    found = compare([runs[0], runs[2]], names=["a", "b"])
    assert not found.numbers.query("minus != ''")["paired"].any() and "dagger" in found.note
    assert found.table[LATENT][2].endswith("\N{DAGGER}") and r"\dagger" in found.latex()


def test_solved_pairs_show_the_accuracy_before_selection(runs):
    selection = {"tried": 120, "kept": 48, "accuracy": 0.4, "low": 0.3, "high": 0.5, "guess": 0.1}
    solved = replace(runs[0], about=runs[0].about | {"selection": selection, "solved": True})
    numbers = compare({"all": runs[0], "solved": solved}).numbers.query("measure == @ACCURACY")
    assert list(numbers["value"]) == pytest.approx([1, 0.4, -0.6]) and not numbers["paired"].any()
    assert ACCURACY in compare([solved]).table


def test_a_grid_of_the_last_release_stands_for_its_cells():
    found = compare(FIXTURES / "grid-v1")
    assert list(found.calls) == ["tiny-latent-tail", "tiny-natural"]
    assert found.numbers.query("minus != ''")["paired"].all()


def test_bad_arguments_get_one_line(runs, tmp_path):
    mistakes = {
        "1 to 48 results": ([],),
        "2 different names": (runs[:2], ["a", "a"]),
        "holds no whole result": ([tmp_path],),
        "not DataFrame": ([pd.DataFrame()],),
    }
    for message, arguments in mistakes.items():
        with pytest.raises(InputError, match=message):
            compare(*arguments)


def test_the_saved_table_keeps_names_as_text(runs, tmp_path):
    names = [r"[50%] \input{x} & $_^", "SIM-CoT with six latents, seed 1", "c"]
    compare(runs, names).save(tmp_path)
    assert b"/Type3" not in (tmp_path / "figures" / "comparison.pdf").read_bytes()
    latex = (tmp_path / "comparison.tex").read_text()
    assert r"{[}50\%{]}" in latex and r"\textbackslash{}input" in latex and r"\input" not in latex


def test_a_comparison_says_why_a_high_rate_was_not_called_and_what_else_differs(runs):
    found = compare([runs[0], FIXTURES / "format-2" / "solved"], names=["a", "b"])
    rates = found.numbers.query("result == 'a'").set_index("measure")["value"]
    written = runs[0].rows.query("measure == 'prompt kv'")["decoded_win"].mean()
    assert rates[f"{PROMPT}, written"] == written < 0.8 and found.calls["a"].startswith("no call")
    assert "planted by training in b" in found.note and "The tasks differ" in found.note
    assert "independent" not in found.note and "Latent cache" in found.summary().terms
