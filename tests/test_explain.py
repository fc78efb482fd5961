"""One sample under every question, and results that can be repeated."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch

import scit
from scit.accuracy import held_out_problems
from scit.cli import main
from scit.grid.lab import Lab
from scit.pair_files import write_pairs
from scit.questions import explaining
from scit.study.request import QUESTIONS
from scit.training.known import KNOWN
from scit.training.wired import mix_chain, wire

PARTS = ("usage", "routes", "verdict", "trace")
HARDER = "balls[P=2..36]"  # The default model solves about two in three of these.


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tail():
    return scit.Engine(scit.load("tiny-latent-tail"))


def write_problems(path, problems):
    Path(path).parent.mkdir(exist_ok=True)
    lines = (json.dumps({"question": p.prompt, "answer": p.answer}) for p in problems)
    Path(path).write_text("\n".join(lines))


def chain_problems(n):
    return held_out_problems("chain", n, model=scit.load("tiny-chain"))


def test_an_imperfect_model_gets_one_accuracy_and_each_questions_own_answer(tail):
    told = scit.explain(tail, HARDER, n=32, quick=True)
    problems = held_out_problems(HARDER, 32, model=tail.model)
    by_hand = scit.accuracy.answers(tail, problems)["correct"].mean()
    stated = [told.accuracy["rate"], told.usage.table["rate"][0], told.routes.accuracy]
    stated += [told.verdict.competence, told.trace.accuracy["rate"]]
    assert stated == [by_hand] * 5 and by_hand < 0.8
    assert told.solved and "solved pairs only" in told.explain()[0]
    alone = scit.diagnose(tail, HARDER, n=32, solved=True)
    assert told.verdict.checks == alone.checks and alone.segment == "latent"
    solved = set(told.usage.pairs["recipient"]) & set(told.verdict.pairs["recipient"])
    assert len(solved) >= 8


def test_a_guesser_gets_no_account_but_a_reason():
    told = scit.explain(wire(KNOWN["chance"].wiring), mix_chain, n=16, quick=True)
    assert told.usage.reason == "guessing" and list(told.parts()) == ["usage"]
    assert told.line()["call"] == "no answer: no better than a guess"
    assert set(told.reasons) == {"routes", "verdict", "trace"}


def test_usage_makes_no_call_where_the_sample_is_not_shown_to_beat_a_guess():
    # 19 of 190 beats a guess of 11 at one look, but not after the several that it takes.
    problems = chain_problems(190)
    answers = [problem.answer for problem in problems[:19]] + ["500"] * 11
    answers += [str(number) for number in range(600, 760)]
    relabelled = [replace(p, answer=answer) for p, answer in zip(problems, answers, strict=True)]
    write_problems("data/test.jsonl", relabelled)
    told = scit.explain(scit.load("tiny-chain"), "data/test.jsonl", n=16, quick=True)
    assert told.accuracy["n"] == 190 and told.accuracy["low"] < told.accuracy["guess"]
    assert told.usage.reason == "guessing" and list(told.parts()) == ["usage"]


def test_a_question_that_breaks_costs_only_itself(tail, monkeypatch):
    monkeypatch.setattr(explaining, "routes", lambda *_: 1 / 0)
    told = scit.explain(tail, n=24, quick=True)
    assert told.routes is None and told.verdict.segment == "latent"
    assert "ZeroDivisionError" in told.about["failed"]["routes"]


def test_explain_saves_four_ordinary_results_and_can_be_rerun(capsys):
    assert main(["explain", "--model", "tiny-natural", "--n", "32", "--quick", "--out", "a"]) == 0
    assert [scit.read_result(Path("a", part)).kind for part in PARTS] == list(PARTS)
    assert scit.read_result("a").headline in Path("a/report.html").read_text("utf-8")
    capsys.readouterr()
    assert main(["rerun", "a/verdict", "--out", "b"]) == 0
    assert "are the stored ones" in capsys.readouterr().out


def test_a_dry_run_estimates_and_writes_nothing(capsys):
    assert main(["explain", "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"about \d+ (s|min)", printed) and "GB of weights" in printed
    assert not list(Path().iterdir())


def test_a_rerun_names_what_is_missing_or_has_changed(capsys):
    problems = chain_problems(25)
    write_problems("data/test.jsonl", problems[:24])
    options = ["--steps", "5", "--problems", "data/test.jsonl", "--quick", "--seed", "3"]
    assert main(["usage", *options, "--out", "first"]) == 0

    def refusal(*more):
        capsys.readouterr()
        assert main(["rerun", "first", "--out", "again", *more]) == 2
        return capsys.readouterr().err

    Path("data").rename("moved")
    assert "data/test.jsonl is missing" in refusal()
    write_problems("edited.jsonl", problems[1:])
    assert "edited.jsonl has changed" in refusal("--problems", "edited.jsonl")
    moved = ["--problems", "moved/test.jsonl"]
    assert "checkpoint_hash" in refusal(*moved, "--model", "tiny-pause")
    assert not Path("again").exists()
    assert main(["rerun", "first", "--out", "again", *moved]) == 0
    first, again = scit.read_result("first"), scit.read_result("again")
    pd.testing.assert_frame_equal(first.rows, again.rows)
    assert again.rows["stop"].max() == 5


def test_a_rerun_imports_no_code_that_was_not_typed(capsys):
    source = "from pathlib import Path\nfrom scit.templates import balls\nPath('ran').touch()\n"
    Path("their_task.py").write_text(source)
    assert main(["run", "--task", "their_task:balls", "--n", "16", "--out", "first"]) == 0
    Path("ran").unlink()
    Path("their_task.py").write_text(source + "# edited\n")
    assert main(["rerun", "first", "--out", "again"]) == 2 and not Path("ran").exists()
    assert "--task their_task:balls" in capsys.readouterr().err
    Path("their_task.py").write_text(source)
    assert main(["rerun", "first", "--out", "again", "--task", "their_task:balls"]) == 0


def test_an_advised_command_keeps_the_models_options_and_the_whole_path():
    write_problems("my data/test.jsonl", chain_problems(4))
    used = scit.usage(scit.load("tiny-chain", steps=4), "my data/test.jsonl", steps=False)
    words = shlex.split(used.summary().command)
    assert words[:8] == "scit usage --model tiny-chain --steps 4 --problems".split() + [
        "my data/test.jsonl"
    ]
    assert main(words[1:]) == 0


def test_the_usual_settings_are_the_functions_defaults():
    for question in ("usage", "routes", "verdict", "trace", "explain"):
        usual = QUESTIONS[question].usual
        for name, default in getattr(scit, QUESTIONS[question].function).__kwdefaults__.items():
            assert default == usual[name] if name in usual else not default, name


@pytest.mark.parametrize(
    "first, second",
    [
        ("trace --quick --n 24", "trace --quick --n 24 --floor 0.99"),
        ("usage --quick --problems a/test.jsonl", "usage --quick --problems b/test.jsonl"),
        ("usage --quick --n 16", "usage --quick --n 16 --steps 4"),
    ],
)
def test_another_request_gets_another_folder_or_is_refused_before_the_work(first, second, capsys):
    problems = chain_problems(32)
    write_problems("a/test.jsonl", problems[:16])
    write_problems("b/test.jsonl", problems[16:])
    assert main(first.split()) == 0
    [folder] = Path("outputs").iterdir()
    capsys.readouterr()
    assert main([*second.split(), "--out", str(folder)]) == 2
    assert "blind guess" not in capsys.readouterr().out
    assert main(second.split()) == 0 and len(list(Path("outputs").iterdir())) == 2


def test_accuracy_on_another_file_of_the_same_name_is_refused():
    problems = chain_problems(8)
    for folder, some, status in (("a", problems[:4], 0), ("b", problems[4:], 2)):
        write_problems(f"{folder}/test.jsonl", some)
        command = f"accuracy --model tiny-chain --problems {folder}/test.jsonl --out out"
        assert main(command.split()) == status
    assert main(["rerun", "out", "--out", "again"]) == 0


def test_a_model_is_not_tested_on_the_questions_that_it_was_trained_on():
    write_problems("sums.jsonl", held_out_problems("balls", 200))
    recipe = {"data": "sums.jsonl", "objective": "answer", "updates": 1, "model": {"layers": 1}}
    scit.train(recipe, "model", evaluate_on=2)
    used = scit.usage(scit.load("model"), "sums.jsonl", steps=False)
    assert all(map(scit.pairs.seen.is_held_out, used.pairs["recipient"]))
    assert used.about["trained"] == 200 - len(used.pairs) > 160
    assert "was trained on them" in repr(used)


def test_the_bench_has_the_verdicts_gate_and_split(tail):
    pairs = []
    for place, pair in enumerate(scit.make_pairs("balls", 100, model=tail.model)):
        answers = [pair.candidates["recipient"], pair.candidates["counterfactual"]]
        own, other = answers[::-1] if place < 17 else answers
        candidates = {"recipient": own, "counterfactual": other}
        pairs.append(scit.Pair(pair.recipient, pair.source, candidates, options=answers))
    write_pairs(pairs, "two.jsonl")
    assert scit.diagnose(tail, pairs).no_call_kind == "incompetent"  # 0.83, and the gate is 0.87
    assert not Lab(tail, "balls", "two.jsonl", 100, 0, None).competent

    shared = [replace(p, recipient=pairs[20 + i // 4].recipient) for i, p in enumerate(pairs[60:])]
    shared = [
        replace(p, candidates={"recipient": "1", "counterfactual": "2"}, options=()) for p in shared
    ]
    write_pairs(shared, "shared.jsonl")
    sides = Lab(tail, "balls", "shared.jsonl", 40, 0, None).split
    choose, score = ({pair.recipient for pair in side} for side in sides)
    assert choose and score and not choose & score


def test_a_count_of_steps_is_refused_and_a_low_floor_is_taken():
    model = scit.load("tiny-chain")
    with pytest.raises(scit.InputError, match="load the model with steps=3"):
        scit.usage(model, steps=3)
    assert scit.trace(model, n=24, floor=0.2, details=False).floor == 0.2


@torch.no_grad()
def test_a_trained_imperfect_model_is_traced_at_the_defaults():
    """Noise in its weights leaves tiny-chain its mechanism, and costs it a problem in four."""
    model, draws = scit.load("tiny-chain"), torch.Generator().manual_seed(0)
    for weight in model.lm.transformer.h.parameters():
        if weight.ndim == 2:
            weight += 0.33 * weight.std() * torch.randn(weight.shape, generator=draws)
    traced = scit.trace(model, n=128, details=False)
    assert traced.accuracy["rate"] < 0.8
    assert traced.headline.startswith("v1 is held in h1; v2 in h2; v3 in h3")
    unselected = scit.trace(model, n=128, details=False, solved=False).table
    assert unselected.query("variable == 'v1' and site == 'h'")["rate"].max() < 0.8
