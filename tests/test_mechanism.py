"""Usage and trace, against wired models, the model's own forward, and hand calculations."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import scit
from scit.basics import InputError, NotApplicable
from scit.pairs.support import unseen_problems
from scit.plots.mechanism import exhibits
from scit.questions.ablations import usage
from scit.questions.closeups import close_up
from scit.questions.holding import Floor, counting, holdings
from scit.questions.needs import REPLACEMENTS, TARGETS, judge_needs, replacement_table
from scit.questions.tracing import trace
from scit.study.sample import Trial
from scit.templates import Problem
from scit.training.known import KNOWN, check_known
from scit.training.wired import RELAY, mix, mix_chain, wire


@pytest.fixture(scope="module")
def relay():
    return scit.Engine(wire(RELAY))


@pytest.fixture(scope="module")
def chain():
    return scit.Engine(scit.load("tiny-chain"))


@pytest.mark.parametrize("kind", ["waits", "idle", "copier", "chance", "mixed", "two options"])
def test_wired_models_get_their_truth_and_nothing_else(kind):
    claims = check_known(kind, seed=5, n=256 if kind == "two options" else 96)
    assert set(claims["outcome"]) == {"found"}, claims.query("outcome != 'found'")


def test_zeros_that_break_a_model_do_not_decide():
    used = usage(wire(KNOWN["waits"].wiring), mix_chain, n=64, steps=False)
    outcomes = used.table.set_index(["target", "replacement"])["outcome"]
    assert outcomes["entries", "zero"] == "lost" and used.needs == "positions"
    assert "does hurt, but that alone does not count" in " ".join(used.explain())


def test_a_weak_model_is_traced_on_solved_pairs_unless_told_not_to():
    engine = scit.Engine(wire(KNOWN["weak"].wiring))
    plain = trace(engine, mix_chain, n=64, solved=False, details=False)
    assert plain.reason == "weak" and "solved=True" in plain.summary().command
    solved = trace(engine, mix_chain, n=64, details=False)
    assert solved.headline == "v1 is held in h1; v2 in h2; v3 in h3 and entry 3"
    assert solved.about["selection"]["low"] < 4 / 7 < solved.about["selection"]["high"]


def test_stopping_early_names_the_steps_that_all_the_problems_would():
    """Two in three of these labels are spoilt, so the model seems weak and the margin is tiny."""
    problems = unseen_problems(mix_chain, 192)
    problems = [p if i % 3 == 0 else replace(p, answer=str(i)) for i, p in enumerate(problems)]
    engine = scit.Engine(wire(RELAY))
    used = usage(engine, problems, n=192)
    steps = used.tables["steps"].query("replacement in ['donor', 'mean']")
    lost = steps.query("outcome == 'lost'").groupby(["target", "latent"]).size()
    assert lost.to_dict() == {("entries", 3): 2, ("h", 1): 2, ("h", 2): 2, ("h", 3): 2}
    assert steps.query("outcome != 'lost'")["n"].max() <= 64

    by_prompt = {problem.prompt: problem for problem in problems}
    trials = [Trial(by_prompt[p.recipient], by_prompt[p.source]) for p in used.pairs.itertuples()]
    plain = engine.answer(trials, scit.Patch(2, None, hidden=True, write="mean"))
    rows = used.rows.query("table == 'steps' and target == 'h' and replacement == 'mean'")
    rows = rows[rows["latent"] == 2]
    assert rows["text"].tolist() == plain[: len(rows)]


def test_lucky_guesses_are_not_traced():
    traced = trace(wire(KNOWN["chance"].wiring), mix_chain, n=32, solved=True)
    assert traced.reason == "guessing" and traced.found.empty
    assert traced.line()["call"] == "no trace: no better than a guess"
    assert traced.summary().command.startswith("scit.accuracy") and exhibits(traced)


@torch.no_grad()
def plain_rollout(model, prompt, forced):
    """The latents and the reply, by full forward passes. `forced` replaces latents by number."""
    embed, latents = model.lm.get_input_embeddings(), []
    x = embed(torch.tensor(model.prompt_ids(prompt)))
    for step in range(1, model.steps + 1):
        state = model.lm.base_model(inputs_embeds=x[None]).last_hidden_state[:, -1]
        latents.append(forced.get(step, model.projection(state)))
        x = torch.cat([x, latents[-1]])
    x = torch.cat([x, embed(torch.tensor(model.lead_ids()))])
    token = model.lm(inputs_embeds=x[None]).logits[0, -1].argmax()
    return dict(enumerate(latents, 1)), model.tokenizer.decode([int(token)])


def test_a_trained_model_against_its_own_forward(chain):
    traced, used = trace(chain, n=32, details=False), usage(chain, n=32, steps=False)
    assert used.needs == "recurrence" and traced.headline.startswith("v1 is held in h1; v2 in h2")
    for result, wanted, steps in [
        (traced, "site == 'h' and latent == 2", [2]),
        (used, "target == 'h' and replacement == 'donor'", range(1, chain.model.steps + 1)),
    ]:
        for row in result.rows.query(wanted).head(6).itertuples():
            pair = result.pairs.loc[row.pair]
            theirs = plain_rollout(chain.model, pair["source"], {})[0]
            forced = {step: theirs[step] for step in steps}
            assert row.answer == plain_rollout(chain.model, pair["recipient"], forced)[1]


def test_worked_problems_predict_what_a_hand_calculation_does(tmp_path):
    lines = [
        {
            "question": p.prompt,
            "answer": "<<{A}-{C}={P}>> <<{P}+{B}={answer}>>\n#### {answer}".format_map(p.values),
        }
        for p in unseen_problems("balls", 120)
    ]
    (tmp_path / "balls.jsonl").write_text("\n".join(map(json.dumps, lines)))
    model = scit.load("tiny-latent-tail")
    traced = trace(model, tmp_path / "balls.jsonl", n=48, solved=True, latents=[1, 2])
    sides = (traced.pairs[side].str.extractall(r"(\d+)")[0] for side in ("recipient", "source"))
    own, other = (side.astype(int).unstack() for side in sides)
    counts = counting(traced.pairs)["step_1"]
    by_hand = other[0] - other[2] + own[1]
    assert counts.sum() > 30 and (traced.pairs["if_step_1"] == by_hand.astype(str))[counts].all()
    assert {"step_1", "answer", "number_1"} <= set(traced.table["variable"])
    assert traced.tables["narrowing"].query("found")["part"].iloc[1] == "layer 2, values"  # planted
    assert exhibits(traced)


def test_a_sorted_file_with_repeats_is_sampled_fairly(relay, tmp_path):
    problems = unseen_problems(mix_chain, 200)
    wrong = [
        (p.prompt, mix(int(p.answer), 1) if i >= 60 else p.answer) for i, p in enumerate(problems)
    ]
    pd.DataFrame(wrong[:60] * 5 + wrong, columns=["question", "answer"]).to_csv(
        tmp_path / "sorted.csv", index=False
    )
    used = usage(relay, str(tmp_path / "sorted.csv"), n=100, steps=False)
    assert used.about["repeats"] == 300 and used.pairs["recipient"].is_unique
    assert used.table["low"][0] < 0.3 + 0.7 / 7 < used.table["high"][0]


def test_rollouts_that_stop_at_different_steps(relay):
    first = relay.states(["Mix 0 0 0 0 0"]).latents[0, 0]

    def stop(latents):  # after the third latent, unless v1 is 0
        return (latents[:, 0] @ first < 0.5) & (latents.shape[1] == 3)

    engine = scit.Engine(replace(relay.model, stop=stop))
    used, traced = usage(engine, mix_chain, n=48), trace(engine, mix_chain, n=192)
    assert set(used.rows["stop"]) == {3, 4} and exhibits(used) and exhibits(traced)
    sizes = traced.table.query("site == 'h' and variable == 'answer'")["n"].tolist()
    assert sizes[0] == sizes[2] > 3 * sizes[3]
    assert used.tables["counts"]["latents"].tolist() == [0, 1, 2, 3, 4]


def test_twins_are_reported_as_such(relay):
    program = {
        "v1": lambda a, b: mix(a, b),
        "double": lambda v1: 2 * v1,
        "answer": lambda double, c, d, e: mix(mix(mix(double // 2, c), d), e),
    }
    traced = trace(relay, replace(mix_chain, program=program), n=48, details=False)
    assert traced.headline == "v1 or double is held in h1"
    assert "These pairs cannot tell double and v1 apart." in traced.explain()


def test_noise_is_never_named():
    rng = np.random.default_rng(0)
    answers = rng.integers(0, 2, (8, 320)).astype(str)
    names = ["answer_recipient", "answer_source", *(f"if_v{k}" for k in range(6))]
    pairs = pd.DataFrame(dict(zip(names, answers, strict=True)))
    pairs = pairs.assign(if_answer=pairs["answer_source"], chooses=pairs.index >= 256)
    site, pair = np.indices((300, 320)).reshape(2, -1)
    said = rng.integers(0, 2, len(site)).astype(str)
    rows = pd.DataFrame({"site": site, "pair": pair, "answer": said})
    assert not holdings(rows, pairs, ["site"], Floor(0.8))["found"].any()


def test_a_reshuffle_of_errors_is_rarely_called_a_need():
    """Every condition is right on a fresh 40% of the problems, so none does harm."""
    rng, calls = np.random.default_rng(0), []
    conditions = [("nothing", "none"), ("latents", "none")]
    conditions += [(target, way) for target in TARGETS for way in REPLACEMENTS]
    rows = pd.DataFrame(conditions, columns=["target", "replacement"])
    rows = rows.merge(pd.DataFrame({"pair": range(128)}), how="cross")
    for _ in range(60):
        table = replacement_table(rows.assign(correct=rng.random(len(rows)) < 0.4), 0.02)
        calls.append(judge_needs(table, 0.02)[0])
    assert calls.count(None) >= 57


def test_results_open_without_torch(relay, tmp_path):
    results = {"usage": usage(relay, mix_chain, n=32), "trace": trace(relay, mix_chain, n=32)}
    for name, result in results.items():
        scit.save_result(result, tmp_path / name)
        back = scit.read_result(tmp_path / name)
        assert repr(back) == repr(result) and back.line() == result.line()
        pd.testing.assert_frame_equal(back.examples(), result.examples(), check_dtype=False)
    code = "import sys, scit; print(*map(scit.read_result, sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, *(str(tmp_path / name) for name in results)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.split()[-1] == "False" and "v1 is held in h1" in printed


def test_usage_says_when_the_latents_do_not_depend_on_the_problem():
    same, varied = (usage(scit.load(f"tiny-{x}"), n=16, steps=False) for x in ("pause", "chain"))
    assert same.line()["latent_spread"] == 0 and "do not depend on the problem" in str(same)
    assert varied.line()["latent_spread"] > 0.5 and "depend on the problem" not in str(varied)


@pytest.mark.parametrize("ask", [usage, trace])
def test_too_few_problems_give_no_answer_and_a_command(relay, ask):
    for n in (2, 15):
        result = ask(relay, mix_chain, n=n)
        assert result.reason == "few" and result.summary().command.endswith("n=256)")


def question(text, answer):
    return Problem("own", {}, {}, text, answer)


PLAIN = replace(mix_chain, program=lambda a, b, c, d, e: {"answer": a + b + c + d + e})
ASKED = [question("Mix 1 2 3 4 5", "1"), question("Mix 0 2 3 4 5", "1")]


@pytest.mark.parametrize(
    ("ask", "task", "options", "message"),
    [
        (usage, None, {}, "records no training task"),
        (usage, mix_chain, {"n": 10**6}, "n must be"),
        (usage, mix_chain, {"n": 2.5}, "n must be"),
        (usage, mix_chain, {"seed": -1}, "seed"),
        (usage, ASKED[:1] * 9, {}, "at least two"),
        (usage, [*ASKED, question("Mix 1 2 3 4 5", "2")], {}, "both the answers"),
        (usage, [*ASKED, "balls"], {}, "mixture"),
        (usage, "missing.jsonl", {}, "missing.jsonl"),
        (trace, PLAIN, {}, "one function"),
        (trace, ASKED, {}, "calculator steps"),
        (trace, [mix_chain, "balls"], {}, "choose one task"),
        (trace, mix_chain, {"floor": 80}, "from 0 to 1"),
        (trace, mix_chain, {"latents": [0, 1]}, "from 1 to 4"),
    ],
)
def test_bad_requests_are_refused(relay, ask, task, options, message):
    with pytest.raises(InputError, match=message):
        ask(relay, task, **options)


def test_a_model_without_latents_does_not_apply(relay):
    with pytest.raises(NotApplicable):
        usage(replace(relay.model, steps=0), mix_chain)


def test_a_close_up_keeps_text_as_text(relay):
    view = close_up(relay, "Mix 1 2 3 4 5", patches={"<b>mine": scit.Patch(write="zero")})
    page = replace(view, prompt="<script>")._repr_html_()
    assert "<script>" not in page and "<b>mine" not in page and "&lt;b&gt;mine" in page
