"""A model knows the questions that it was trained on, whatever has become of their file."""

import json
import random
from pathlib import Path

import pytest

import scit
from scit.checkpoints.folders import save
from scit.pair_files import read_questions
from scit.pairs.seen import trained_on_question
from scit.solution_graphs import graph_pairs, input_pairs, read_graphs
from scit.training.preparation import training_data
from scit.training.recipes import read_recipe

OLDER = Path(__file__).parent / "fixtures/file-trained-v2"  # trained on sums.csv, of `SUMS`
SUMS = [(f"What is {a} plus 2?", a + 2) for a in range(60)]
MORE = [(f"What is {a} plus 3?", a + 3) for a in range(60)]
SHORT = {"updates": 1, "batch_size": 2, "evaluate_on": 1, "steps": 2}


def write(path, rows):
    if path.suffix == ".csv":
        lines = ["question,answer", *(f"{question},{answer}" for question, answer in rows)]
    else:
        lines = [json.dumps({"question": question, "answer": answer}) for question, answer in rows]
    path.write_text("\n".join(lines) + "\n")
    return path


def drawn(path):
    """The questions that training really draws from a file."""
    data = training_data(read_recipe({"data": str(path)}))
    return {problem.prompt for problem in data.draw(random.Random(0), 3000)}


def seen_among(rows, model, origin=None):
    return set(filter(trained_on_question(model, origin), (question for question, _ in rows)))


def test_a_model_remembers_each_file_that_it_was_trained_on(tmp_path):
    first, second = write(tmp_path / "a.csv", SUMS), write(tmp_path / "b.jsonl", MORE)
    shape = {"layers": 1, "width": 8, "heads": 2}
    scit.train(SHORT, tmp_path / "first", model=shape, data=str(first))
    model = scit.load(tmp_path / "first")
    assert seen_among(SUMS + MORE, model) == drawn(first)
    assert all(trained_on_question(model)(q.replace(" ", "  ")) for q in drawn(first))
    assert "plus" not in (tmp_path / "first/scit.json").read_text()
    scit.train(SHORT, tmp_path / "second", init=str(tmp_path / "first"), data=str(second))
    save(scit.load(tmp_path / "second"), tmp_path / "copy")
    assert seen_among(SUMS + MORE, scit.load(tmp_path / "copy")) == drawn(first) | drawn(second)


@pytest.mark.parametrize(
    ("name", "rows"),
    [("renamed.csv", SUMS), ("sums.jsonl", SUMS[::-2]), ("longer.jsonl", SUMS + MORE)],
)
def test_an_older_checkpoint_recognises_its_file(tmp_path, name, rows):
    trained, model = drawn(write(tmp_path / "original.csv", SUMS)), scit.load(OLDER)
    path = write(tmp_path / name, rows)
    for origin in (path, read_questions(path)):
        assert seen_among(SUMS, model, origin) == trained
        assert trained_on_question(model, origin).doubt is None


def test_what_an_older_checkpoint_knows_is_kept_through_init(tmp_path):
    old, new = write(tmp_path / "sums.csv", SUMS), write(tmp_path / "more.csv", MORE)
    scit.train(SHORT, tmp_path / "out", init=str(OLDER), data=str(new))
    model = scit.load(tmp_path / "out")
    assert seen_among(SUMS, model, old) == drawn(old)
    assert seen_among(MORE, model, new) == drawn(new)
    assert "sums.csv" in trained_on_question(model, new).doubt


def test_a_model_that_was_trained_on_no_file_has_seen_none():
    seen = trained_on_question(scit.load("tiny-natural"))
    assert seen.doubt is None and not any(seen(question) for question, _ in SUMS)


def test_an_edited_problem_is_never_one_that_was_trained_on(tmp_path):
    """The file has every sum of its range, so most edits are rows of it."""
    sums = [(a, b) for a in range(10, 30) for b in range(2, 9)]
    rows = [
        (f"Al has {a} and gets {b} . Total ?", f"<<{a}+{b}={a + b}>> #### {a + b}") for a, b in sums
    ]
    file = write(tmp_path / "sums.jsonl", rows)
    scit.train(SHORT, tmp_path / "model", model={"layers": 1, "width": 8}, data=str(file))
    model, trained = scit.load(tmp_path / "model"), drawn(file)
    held_out = [problem for problem in read_questions(file) if problem.prompt not in trained]

    assert any(pair.source in trained for pair in graph_pairs(held_out)[0])
    oracles = [pair.source for pair in graph_pairs(held_out, model=model)[0]]
    inputs = [each for problem in held_out for each in input_pairs(problem, model=model)]
    oracles += [each.pair.source for each in inputs if each.pair]
    donors = [graph.redraw(random.Random(0), model) for graph in read_graphs(held_out)[0]]
    edited = oracles + [donor.prompt for donor in donors if donor]
    assert len(edited) > 2 * len(held_out) and not trained.intersection(edited)
