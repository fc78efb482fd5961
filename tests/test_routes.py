"""Routes, against wired truths, against patches that the design only implies, and on odd input."""

import json
from dataclasses import replace
from functools import cache
from itertools import permutations, product
from random import Random

import numpy as np
import pytest

import scit
from scit import Patch
from scit.basics import NotApplicable
from scit.cli import main
from scit.pair_files import write_pairs
from scit.questions.route_rule import HELD, ROUTES
from scit.templates import Problem
from scit.training.known_routes import WIRED
from scit.training.wired import RELAY, mix_chain, wire


@cache
def engine(name):
    return scit.Engine(scit.load(name))


@cache
def natural():
    return scit.routes(engine("tiny-natural"), "balls", 24)


def pairs_of(routed):
    lines = routed.pairs.to_dict("records")
    answers = [{k: line[f"answer_{k}"] for k in ("recipient", "counterfactual")} for line in lines]
    return [scit.Pair(p["recipient"], p["source"], a) for p, a in zip(lines, answers, strict=True)]


@pytest.mark.parametrize("kind", ["shifted", "pauses", "weak", "two options", "variable stop"])
def test_a_wired_model_gets_its_routes_and_steps(kind):
    known = WIRED[kind]
    model = replace(wire(known.wiring, slips=True), stop=known.stop)
    routed = scit.routes(model, known.wiring.task, 20)
    assert routed.routes == {name: truth.routes[0] for name, truth in known.truth.items()}
    assert routed.handed_over == {name: truth.handed_over for name, truth in known.truth.items()}
    assert routed.floor == pytest.approx(0.867 if kind == "two options" else 0.8, abs=1e-3)
    assert routed.rows["stop"].nunique() == (2 if known.stop else 1)


def test_a_split_has_the_shares_of_the_problems_that_go_each_way():
    routed = scit.routes(wire(WIRED["mixed"].wiring), mix_chain, 64, timeline=False)
    own = routed.pairs[routed.pairs["input"] == "c"]
    relayed = np.mean([int(prompt.split()[-1]) < 4 for prompt in own["recipient"]])
    line = routed.table.set_index("input").loc["c"]
    assert line["route"] == "split"
    assert list(line[list(ROUTES)]) == pytest.approx([1 - relayed, 0, relayed])
    assert "timeline" not in routed.tables and routed.figure()


def test_a_guesser_is_not_patched(tmp_path):
    routed = scit.routes(wire(WIRED["chance"].wiring), mix_chain, 32)
    assert routed.reason == "guessing" and routed.rows.empty
    assert routed.routes == dict.fromkeys("abcde")
    scit.save_result(routed, tmp_path)
    assert repr(scit.read_result(tmp_path)) == repr(routed)


def test_shares_sum_to_one_even_when_neither_answer_is_written():
    table = natural().table
    assert table["neither"].max() > 0.1
    assert table[list(ROUTES)].sum(axis=1).tolist() == pytest.approx([1, 1, 1])
    for route in ROUTES:
        assert (table[f"{route}_low"] <= table[route]).all()
        assert (table[route] <= table[f"{route}_high"]).all()


def test_swapping_the_prompt_from_the_other_side_is_swapping_the_entries_with_h():
    routed = natural()
    rows = routed.rows.query("swap == 'prompt' and reverse and at == 5").sort_values("pair")
    swapped = engine("tiny-natural").decode(pairs_of(routed), [Patch(step=5, hidden=True)])
    assert swapped["answer"].tolist() == rows["answer"].tolist()
    assert rows["moved"].nunique() > 1


def test_the_timeline_ends_with_the_latents_rate():
    tables = natural().tables
    ends = tables["timeline"].query("swap == @HELD and at == 7", local_dict={"HELD": HELD})
    assert ends["rate"].tolist() == tables["sets"].query("swap == 'latents'")["rate"].tolist()


def test_long_rollouts_of_many_lengths_are_counted_in_shares():
    def stop(latents):
        return latents.shape[1] >= 10 + (latents[:, 0, 0].abs() * 100).long() % 7

    routed = scit.routes(replace(scit.load("tiny-chain"), steps=16, stop=stop), "chain", 4)
    assert routed.rows["stop"].nunique() > 2 and routed.clock.unit == "share"
    counts = routed.tables["timeline"].query("swap == 'prompt'").groupby("at")["n"].sum()
    assert counts.tolist() == [len(routed.pairs)] * 11
    assert routed.figure()


def test_too_few_pairs_give_shares_but_no_route_and_say_how_many_would_do():
    routed = scit.routes(engine("tiny-sum"), "balls", 6, timeline=False)
    assert routed.routes == dict.fromkeys("ABC") and routed.table["direct"].iloc[-1] == 1
    assert routed.summary().command.endswith("--n 16 --quick")


def test_inputs_without_pairs_are_listed_with_their_reasons():
    task = scit.Task(
        "mix",
        dict.fromkeys("abcd", range(7)),
        given=lambda a, b, c, d: {"e": d},
        program={"answer": lambda a, b, d, e: (16 * a + 8 * b + 2 * d + e) % 7},
        template="Mix {a} {b} {c} {d} {e}",
    )
    routed = scit.routes(wire(RELAY), task, 16)
    reasons = dict(zip(routed.table["input"], routed.table["reason"], strict=True))
    assert [reasons[name] for name in "cde"] == ["no effect", "not alone", "not alone"]
    assert "c never moves the answer." in routed.explain()
    assert "d cannot be changed alone." in routed.explain()


def test_an_input_is_what_the_prompt_shows_even_if_the_program_reads_something_else():
    hidden = replace(scit.get_task("balls"), program={"answer": lambda P, B: P + B}, steps=())
    assert hidden.inputs == ("A", "B", "C")


def test_worked_problems_are_pooled_by_distance(tmp_path):
    lines = []
    for pair in scit.make_pairs("balls", 24, model=engine("tiny-natural").model):
        A, B, C, P, answer = (pair.recipient_values[k] for k in (*"ABCP", "answer"))
        working = f"<<{A}-{C}={P}>> <<{P}+{B}={answer}>>\n#### {answer}"
        lines.append(json.dumps({"question": pair.recipient, "answer": working}))
    (path := tmp_path / "worked.jsonl").write_text("\n".join(lines))
    routed = scit.routes(engine("tiny-natural"), path, 16, timeline=False)
    assert list(routed.routes) == ["distance 1", "distance 2"]
    assert routed.routes["distance 1"] == "direct"  # which is B
    assert routed.headline.startswith("Inputs at distance 1 are read from the prompt")


def test_questions_without_steps_are_refused_with_the_cause():
    problems = [Problem("own", {}, {}, f"Mix 1 2 3 4 {e}", "3") for e in range(4)]
    with pytest.raises(NotApplicable, match="no calculator steps"):
        scit.routes(wire(RELAY), problems)


def test_own_pairs_of_unequal_lengths_have_no_route():
    answers = {"recipient": "1", "counterfactual": "2"}
    pairs = [scit.Pair(f"Mix 0 0 0 {d} 1", f"Mix 0 0 {d} 2", answers) for d in range(3)]
    assert scit.routes(wire(RELAY), pairs).table["reason"].tolist() == ["length"]


def test_two_models_are_compared_on_their_shared_pairs():
    other = scit.routes(engine("tiny-sum"), "balls", 24, timeline=False)
    numbers = scit.compare({"natural": natural(), "sum": other}).numbers
    change = numbers.query("minus == 'natural'").set_index("measure")
    assert change["paired"].all() and change.loc["B via latents", "low"] > 0.5


def test_the_prompt_figure_marks_the_words_that_change_and_keeps_dollars_as_text():
    routed = natural()
    pairs = routed.pairs.replace({"Alice": r"$\\alice$"}, regex=True)
    figure = replace(routed, pairs=pairs).prompt_figure()
    figure.canvas.draw()
    labels = [text.get_text() for text in figure.axes[0].texts if text.get_weight() == "bold"]
    assert labels == ["A", "B", "C"]
    with pytest.raises(scit.InputError, match="no such pair"):
        routed.prompt_figure(1000)


def puzzle(form, name, aside, is_wumpus):
    """A question that turns on its first fact, as an item of a benchmark file."""
    if form == "prontoqa":
        ends = ("not red", "red")
        question, answer = f"True or false: {name} is red.", str(is_wumpus)
    else:
        ends = ("a tumpus", "a zorpus")
        question, answer = f"Is {name} a zorpus or tumpus?", f"{name} is {ends[is_wumpus]}."
    first = f"{name} is a {'wumpus' if is_wumpus else 'lempus'}."
    rules = [f"Every lempus is {ends[0]}.", f"Every wumpus is {ends[1]}."]
    text = " ".join([first, *rules, "Every {} is a {}.".format(*aside), question])
    return {"question": text, "steps": [first, rules[is_wumpus]], "answer": answer}


@pytest.mark.parametrize("form", ["prontoqa", "prosqa"])
def test_a_model_that_cannot_see_its_latents_reads_a_puzzles_edit_directly(tmp_path, form):
    asides = permutations([f"{letter}ompus" for letter in "bcdfgh"], 2)
    items = [puzzle(form, *choice) for choice in product(["Sue", "Tom"], asides, [False, True])]
    Random(0).shuffle(items)
    for name, part in {"train.json": items[:70], "test.json": items[70:]}.items():
        (tmp_path / name).write_text(json.dumps(part))
    recipe = {"data": str(tmp_path / "train.json"), "objective": "pause", "steps": 2}
    recipe |= {"model": {"layers": 1}, "updates": 80, "batch_size": 16, "learning_rate": 0.01}
    recipe |= {"blind": [{"reader": "answer", "to": ["latent", "last_latent"]}]}
    scit.train(recipe, tmp_path / "model", planted="direct", evaluate_every=80, evaluate_on=8)
    routed = scit.routes(scit.load(tmp_path / "model"), tmp_path / "test.json", 16)
    assert routed.routes == {"distance 2": "direct"}


def test_the_command_finds_the_route_of_a_files_pairs_and_can_be_repeated(tmp_path, capsys):
    pairs = pairs_of(scit.routes(engine("tiny-sum"), "balls", 20, timeline=False))
    write_pairs(pairs[:20], tmp_path / "own.csv")  # which differ in A
    first, again = str(tmp_path / "first"), str(tmp_path / "again")
    assert main(["routes", "--pairs", str(tmp_path / "own.csv"), "--quick", "--out", first]) == 0
    assert "The edit reaches the answer through the latents." in capsys.readouterr().out
    assert json.loads((tmp_path / "first/routes.json").read_text())["inputs"][0]["n"] == 20
    assert main(["rerun", first, "--out", again]) == 0
    assert "The answer and its figures are the stored ones." in capsys.readouterr().out
