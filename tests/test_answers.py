"""One reading of answers: rightly or not at all, for replies and expected answers alike."""

import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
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
    for text in ("Ann is not a wug.", "wug or dax", "Ann is a fep.", "If she is a wug", "wug, dax"):
        assert read_reply(text, options[0], "first", options=options) not in map(canonical, options)
    assert read_reply("False, she is red.", True, "first", options=["True", "False"]) == "false"
    assert {read_reply(text, True, "first") for text in (":\n\nTrue", ": true.")} == {"true"}
    assert read_reply("Result: It is in the hall.", "hall", prefix="Result:") == "hall"
    assert read_reply("The answer is: dark red", "red") == "dark red"


def is_right(reply, expected, parse="first", **more):
    return read_reply(reply, expected, parse, **more) == canonical(expected)


EQUAL = [
    ("(2, 5)", r"\left( 2, 5 \right)"),
    ("45", r"45^\circ"),
    (r"45^{\circ}", "45"),
    (r"\frac34", r"\frac{3}{4}"),
    (r"\frac{1}{6}", "0.1666666666666667"),
    ("0.333333", "1/3"),
    (r"\frac{1}{\sqrt{2}}", r"\frac{\sqrt{2}}{2}"),
    (r"\dfrac{\sqrt{3}}{2} \text{ cm}", r"\frac{\sqrt3}{2}"),
    ("1 + x^{2}", "x^2+1"),
    ("2^3", "8"),
    ("5", "x=5"),
    ("x = 5", "5"),
    ("5.4", r"5.4 \text{ cents}"),
    (r"12 \text{ cm}^2", "12"),
    ("10080", r"10,\!080"),
    ("Evelyn", r"\text{Evelyn}"),
    (r"\textbf{(C)}", "C"),
]
UNEQUAL = [
    (r"3\sqrt{2}", "3"),
    (r"3\sqrt{2}", "2"),
    (r"\frac{\pi}{2}", "2"),
    (r"\frac{\sqrt{3}}{2}", "2"),
    ("2x+1", "2"),
    ("2x+1", "1"),
    ("x - 1", "-1"),
    ("2t", "2"),
    ("(2, 5)", "2"),
    ("(2, 5)", "5"),
    ("(5, 2)", "(2, 5)"),
    ("[2, 5)", "(2, 5)"),
    ("x^3", "x^2"),
    ("52_9", "52_8"),
    ("0.33", "1/3"),
    ("123456789012345678", "123456789012345679"),
    ("silent", "listen"),
    ("10/02/2021", "05/01/2021"),
]


@pytest.mark.parametrize("parse", FORMATS)
def test_a_box_is_compared_whole(parse):
    for cases, right in ((EQUAL, True), (UNEQUAL, False)):
        for said, expected in cases:
            assert is_right(rf"So $\boxed{{{said}}}$.", expected, parse) == right, said


@pytest.mark.parametrize("parse", FORMATS)
def test_no_part_of_an_unboxed_formula_is_the_answer(parse):
    for said, expected in UNEQUAL:
        assert not is_right(FORMATS[parse] + said, expected, parse), said
    assert is_right(FORMATS[parse] + r"$\sqrt{8}$.", r"2\sqrt{2}", parse)


def test_a_box_that_is_cut_off_or_opened_by_the_prefix():
    assert read_reply(r"\boxed{12", "12", "first") is None
    assert is_right(r"\sqrt{8}}$.", r"2\sqrt{2}", prefix=r"So $\boxed{")


def test_hostile_latex_is_stopped_also_outside_the_main_thread(monkeypatch, tmp_path):
    def read(said):
        return read_reply(rf"\boxed{{{said}}}", r"\sqrt{5}", "first")

    code = f"__import__('pathlib').Path('{tmp_path / 'ran'}').touch() + 1 \\pi"
    with ThreadPoolExecutor(3) as threads:
        with monkeypatch.context() as patch:
            patch.setattr("scit.pairs.latex.MAX_SECONDS", 0.5)
            assert threads.submit(read, "9^{9^{9^{9}}}").result() != r"\sqrt{5}"
        found = list(threads.map(read, [r"5^{1/2}", "{" * 5000 + "1" + "}" * 5000, code]))
    assert found[:2] == [r"\sqrt{5}", None] and not (tmp_path / "ran").exists()


def test_plain_answers_never_start_math_verify():
    script = (
        "import sys; from scit.pairs import answers, latex\n"
        r"for reply in ('13', r'\boxed{12}', r'\boxed{\frac12}'): answers.read_reply(reply, 13)"
        "\nassert not latex._judge.cache_info().currsize and 'sympy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("parse", FORMATS)
def test_option_letters(parse):
    def read(reply):
        return read_reply(FORMATS[parse] + reply, "C", parse, options="ABC")

    given = ["C", "(C).", "(C) red.", "C) red", "C. red", "option C.", "( c ) .", "**C**: red"]
    given += ["It is C.", "C is correct", "(C) A cat", "C\n\nQuestion: why?\nA. no"]
    assert {reply: read(reply) for reply in given} == dict.fromkeys(given, "c")
    assert read("(B) blue") == "b"
    none = ["A cat", "I think so", "B or C", "not (C)", "A. red\nB. blue", "(A) red (B) blue"]
    none += ["A and B.", "probably A or C.", "likely A) red or B) blue", "A, B, or C", "vitamin C"]
    none += ["A, B, C, or D.", "B, C, and D.", "A (red) or B (blue).", "B, blue; or C, red"]
    assert {reply: read(reply) for reply in none} == dict.fromkeys(none)
    assert is_right("C) red", "(C)") and is_right("B) red", "red", options=["red", "blue"])


RUN_ON = [
    "7 * 2 = 14\n#### 14\n\nQuestion: A cat has 3 toys and gets 6.\n#### 9",
    "#### 14\n\nA cat has 3 toys and gets 6.\n#### 9",
    "### 14\nQ: And 3 more?\n### 17",
    "#### 14\nA cat has 3. So \\boxed{9}",
]


def test_a_reply_that_runs_on_is_read_by_its_own_answer():
    for reply in RUN_ON:
        assert {read_reply(reply, 0, parse) for parse in ("last", "after_hash")} == {"14"}, reply
    for reply in (
        "The answer is: 14. A cat has 3 toys.",
        "The answer is 14\nWhat is 3 and 6? The answer is 9",
        r"\boxed{14} What is 3 and 6? \boxed{9}",
        "14<|endoftext|>9",
        "The answer is 12. No, the answer is 14.",
    ):
        assert read_reply(reply, 0, "last") == "14", reply
    assert read_reply("### red\nWhich is cold?\n### blue", "red", "after_hash") == "red"
    assert read_reply("\n\nQuestion: A cat has 3 toys.", 3, "first") is None


@pytest.mark.parametrize("expected", ["9 (apples)", "9 apples", "9 cm^2", "$9 per hour"])
def test_a_unit_need_not_be_said(expected):
    assert all(is_right(reply, expected) for reply in ("9", "She has 9.", expected))
    assert not is_right("19", expected)


def test_words_that_change_a_number_are_no_unit():
    assert not is_right("5 minutes", "5 hours")
    assert not any(is_right("3", answer) for answer in ("3 or more", "3 pm", "3 May", "3 pi", "3x"))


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
