"""One reading of answers: rightly or not at all, for replies and expected answers alike."""

import random
import re
from dataclasses import replace
from fractions import Fraction

import pandas as pd
import pytest

import scit
from scit.accuracy import accuracy, answers, held_out_problems, save_accuracy
from scit.basics import InputError
from scit.engine import read_answer
from scit.pairs.answers import canonical, read_reply

FORMATS = {"last": "The answer is: ", "first": " ", "after_hash": "<<2+2=4>>\n### "}
NUMBERS = {
    **{"13.": "13", ".5": "0.5", "\u22125": "-5", "-$5": "-5", "$-5": "-5", "- $ 5": "-5"},
    **{"1/2": "0.5", "1 / 2": "0.5", "2 1/2": "2.5", "2½": "2.5", "1/3": "1/3", "1e3": "1000"},
    **{r"\boxed{13}": "13", r"$\boxed{\frac{3}{4}}$": "0.75", r"\boxed{1{,}200}": "1200"},
    **{"**13**": "13", "1,234.50 dollars": "1234.5", "1 , 234": "1234", "1\u202f234": "1234"},
    **{"50%": "50", "12 cm^2": "12", "12 m²": "12", "5 + 8 = 13": "13", "2.5 million": "2500000"},
    **{"٤٢": "42", "negative 5": "-5", "She has 13 left.": "13", "13...": "13", "(13)": "13"},
    **dict.fromkeys(["2,5", "1.234,5", "1 234", "3:30", "5 + 8", "2^3", "3-4", "1/0", "1/2/3"]),
    **dict.fromkeys([r"\sqrt{2}", "√2", r"2\pi", "5k", "10²", "1.2.3", "I do not know", ""]),
}


@pytest.mark.parametrize("parse", FORMATS)
def test_a_number_is_read_rightly_or_not_at_all(parse):
    assert {text: read_reply(FORMATS[parse] + text, "7", parse) for text in NUMBERS} == NUMBERS


def test_each_format_takes_its_own_number():
    text = "12 + 7 = 19. Then 4, 5 ### 6 or 8"
    assert [read_reply(text, 0, parse) for parse in FORMATS] == ["8", "19", "6"]
    assert read_reply("19", 0, "after_hash") is None
    assert {read_reply(text, 0, "first") for text in (":\n\n1. Add 4", " here. Step 1: 4")} == {
        None
    }
    assert read_reply(" 1. That is all.\nStep 2", 0, "first") == "1"
    assert read_reply(r"So \boxed{13}, after 2 steps", 0) == "13"


def test_random_numbers_survive_every_dress():
    rng = random.Random(0)
    for _ in range(300):
        value = Fraction(rng.randrange(-(10**7), 10**7), rng.choice([1, 1, 4, 100]))
        plain = f"{float(value):{rng.choice(['', ','])}.2f}"
        dressed = rng.choice(["{}", "**{}**", r"\boxed{{{}}}", "${}$", "{} pens", "{}."]).format(
            plain
        )
        dressed = dressed.replace("-", rng.choice(["-", "\u2212", "-$"]))
        for parse, prefix in FORMATS.items():
            assert Fraction(read_reply(prefix + dressed, plain, parse)) == value, dressed


@pytest.mark.parametrize("parse", FORMATS)
@pytest.mark.parametrize(
    "expected",
    ["Ann is a wug.", "True", "hall", "it's C#", "3:30", "a: b", "É!", "?", "U.S.", "x = -2"],
)
def test_writing_the_expected_answer_is_right(parse, expected):
    spaced = " ".join(re.findall(r"\w+|[^\w\s]", expected))
    for text in (expected, spaced, expected.lower(), expected + "\nQuestion: why?"):
        assert read_reply(FORMATS[parse] + text, expected, parse) == canonical(expected)


def test_a_sentence_names_one_option_or_none():
    options = ["Ann is a wug.", "Ann is a dax."]
    for text in ("wug", "A wug.", "She is a wug, since all are.", "Ann is a WUG. Bo is a dax."):
        assert read_reply(text, options[1], "first", options=options) == "ann is a wug"
    for text in ("Ann is not a wug.", "wug or dax", "Ann is a fep.", "If she is a wug"):
        assert read_reply(text, options[0], "first", options=options) not in map(canonical, options)
    assert read_reply("False, she is red.", True, "first", options=["True", "False"]) == "false"
    assert {read_reply(text, True, "first") for text in (":\n\nTrue", ": true.")} == {"true"}
    assert read_reply("Result: It is in the hall.", "hall", prefix="Result:") == "hall"
    assert read_reply("The answer is: dark red", "red") == "dark red"


def test_canonical():
    same = {"1,234.50": "1234.5", "+7": "7", "-0.0": "0", ".5": "0.5", "100": "100", "18.": "18"}
    assert {text: canonical(text) for text in same} == same
    assert all(canonical(text) == text for text in ("1,2", "0,123", "-", ".", "nan", "9" * 30))


@pytest.fixture(scope="module")
def model():
    return scit.load("tiny-latent-tail")


def test_the_engine_uses_the_same_reading(model):
    assert read_answer(model, "The answer is : Ann is a wug .", "Ann is a wug.") == "ann is a wug"
    assert read_answer(model, "The answer is: 1/2", "0.5") == "0.5"


def test_no_option_lets_accuracy_count_a_trained_problem(model):
    problems = held_out_problems("balls[holdout=0.9]", 200, 0, model)
    assert len(problems) == 200
    assert all(scit.get_task("balls").held_out(problem.variables) for problem in problems)


def test_plain_strings_intervals_and_saving(model, tmp_path):
    problems = held_out_problems("balls", 4, model=model)
    prompts, right = [p.prompt for p in problems], [int(p.answer) for p in problems]
    assert answers(model, prompts[0])["correct"].isna().all()
    rows = answers(model, prompts * 5, expected=[*right[:3], 999] * 5)
    [summary] = accuracy(rows).to_dict("records")
    assert (summary["n"], summary["accuracy"]) == (4, 0.75)
    assert (summary["low"], summary["high"]) == pytest.approx((0.3006, 0.9544), abs=1e-4)
    for _ in range(2):
        save_accuracy(rows, tmp_path, {"seed": 0})
    assert list(pd.read_json(tmp_path / "answers.jsonl", lines=True)["text"]) == list(rows["text"])
    with pytest.raises(InputError, match="another seed"):
        save_accuracy(rows, tmp_path, {"seed": 1})
    with pytest.raises(InputError, match="one answer for each"):
        answers(model, prompts, expected=[1])
    with pytest.raises(InputError, match="needs the right answers"):
        accuracy(answers(model, prompts))


def test_a_count_is_an_upper_limit_for_a_model_that_stops(model):
    problems = held_out_problems("balls", 8, model=model)
    stopping = replace(
        model, stop=lambda latents: latents.new_full([len(latents)], latents.shape[1]) >= 2
    )
    cut, free = (
        answers(m, problems, True).groupby("latents")["text"].agg(list) for m in (stopping, model)
    )
    assert list(cut) == [free[min(count, 2)] for count in range(7)]


def test_saving_never_replaces_a_users_file(model, tmp_path):
    (tmp_path / "accuracy.csv").write_text("mine")
    with pytest.raises(InputError, match="accuracy.csv"):
        save_accuracy(answers(model, held_out_problems("balls", 1)), tmp_path, {}, overwrite=True)
    assert (tmp_path / "accuracy.csv").read_text() == "mine"
