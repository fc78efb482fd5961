"""From a model to a verdict, on models whose carrier was planted."""

import json
import shlex
from dataclasses import replace
from functools import cache

import pytest
import torch

import scit
from scit import InputError, Pair, Thresholds
from scit.battery import EXPERIMENTS, Experiment
from scit.models.scratch import scratch_model
from scit.pairs.tasks import get_task
from scit.questions import protocol
from scit.questions.verdicts import digest

CALL = ("status", "segment", "component", "needs_hidden", "necessity")
LATENT = ("active_carrier", "latent", "v", False, "full")


@cache
def engine(name="tiny-latent-tail"):
    return scit.Engine(scit.load(name))


def call(verdict):
    return tuple(getattr(verdict, name) for name in CALL)


def bare(pairs):
    """Pairs as a user's file would give them: two prompts and two answers."""
    labels = ("counterfactual", "recipient")
    return [Pair(p.recipient, p.source, {k: p.candidates[k] for k in labels}) for p in pairs]


@pytest.mark.parametrize(
    "task, n, seed", [("balls", None, 0), ("books", 48, 1), ("coins", 48, 2**31)]
)
def test_the_default_model_is_called_latent_tail_with_full_necessity(task, n, seed):
    verdict = scit.diagnose(engine(), task, n, seed)
    assert call(verdict) == LATENT and not verdict.borderline and not verdict.wanted
    assert "prompt v" not in set(verdict.rows["measure"])
    assert set(verdict.rows.groupby("measure").size()) == {n or 128}


def test_a_planted_prompt_prefix_is_a_carrier_shift():
    verdict = scit.diagnose(engine("tiny-prompt-prefix"), n=48)
    assert (verdict.status, verdict.segment, verdict.necessity) == (
        "carrier_shift",
        "prompt",
        "full",
    )


@pytest.mark.parametrize("name", ["tiny-latent-tail", "tiny-prompt-prefix", "tiny-natural"])
@pytest.mark.parametrize("task", ["balls", "books", "coins"])
def test_every_bundled_model_is_competent_on_every_wording(name, task):
    rows = engine(name).decode(scit.make_pairs(task, 64), [scit.Patch(segment=None)])
    assert rows["target_win"].mean() >= 0.9


def test_below_the_gate_no_patch_is_run():
    torch.manual_seed(0)
    verdict = scit.diagnose(scratch_model(get_task("balls").texts()), n=8)
    assert (verdict.status, verdict.no_call_kind, verdict.competence) == (
        "no_call",
        "incompetent",
        0,
    )
    assert set(verdict.rows["measure"]) == {"clean", "clean oracle"}


def test_the_whole_grid_agrees_with_staging_and_finds_the_planted_layer():
    verdict = scit.diagnose(engine(), n=48, full=True, battery=False)
    assert call(verdict) == LATENT and (verdict.layers, verdict.layer_necessity) == ((2,), "full")
    assert {layer for layer, _ in verdict.heads} == {2}
    assert {"prompt k", "prompt v", "full k", "full v"} <= set(verdict.rows["measure"])
    again = digest(verdict.rows, json.loads(json.dumps(verdict.to_dict()))).judge()
    assert again.checks == verdict.checks and not again.wanted


def test_quick_makes_the_same_call_on_a_prefix_of_the_same_pairs():
    fast, slow = (scit.diagnose(engine(), n=128, quick=quick) for quick in (True, False))
    assert call(fast) == call(slow) and fast.about["n_used"] < slow.about["n_used"] == 128
    both = fast.rows.merge(slow.rows, on=["measure", "pair"])
    assert len(both) == len(fast.rows) and (both["margin_x"] - both["margin_y"]).abs().max() < 1e-3


def test_quick_takes_every_pair_when_a_rate_sits_on_its_threshold():
    verdict = scit.diagnose(engine(), n=100, quick=True, thresholds=Thresholds(floor=0.97))
    assert verdict.about["n_used"] == 100 and verdict.borderline


def test_own_pairs_get_four_candidates_and_list_the_controls_that_they_lack():
    verdict = scit.diagnose(engine(), bare(scit.make_pairs("books", 30)), full=True, battery=False)
    assert call(verdict) == LATENT and verdict.about["task"] == "own pairs"
    assert verdict.rows.filter(like="logp_").notna().sum(axis=1).min() >= 4
    assert verdict.about["failed"] == {} and verdict.about["chance"] == 0.25
    assert "no source 'same_answer'" in verdict.about["not_run"]["latent kv, from same_answer"]
    confirming = verdict.rows.query("measure == 'latent v, layers 2'")["pair"]
    assert len(confirming) == 20 and list(confirming) != list(range(10, 30))


def shorter(pair):
    return replace(pair, source=pair.source.replace(" now", ""))


def test_a_pair_of_unequal_length_is_set_aside():
    pairs = bare(scit.make_pairs("balls", 30))
    pairs[3] = shorter(pairs[3])
    verdict = scit.diagnose(engine(), pairs)
    assert call(verdict) == LATENT and verdict.about["set_aside"] == 1
    assert set(verdict.rows["pair"]) == set(verdict.pairs["pair"]) == set(range(30)) - {3}
    assert "differ in length: 1." in " ".join(verdict.explain())


def test_with_too_few_of_equal_length_the_latent_evidence_is_still_shown():
    pairs = bare(scit.make_pairs("balls", 30))
    verdict = scit.diagnose(
        engine(), pairs[:3] + list(map(shorter, pairs[3:])), thresholds=Thresholds(competence=0)
    )
    assert verdict.no_call_kind == "incomplete" and "of 30 pairs" in verdict.explain()[1]
    assert "Pair 3: The prompt has 30 tokens in the recipient and 29" in verdict.no_call_reason


def test_one_control_of_unequal_length_does_not_block_necessity():
    pairs = scit.make_pairs("balls", 24)
    odd = replace(pairs[5].get("corruption"), text=pairs[0].source.replace(" now", ""), fields={})
    pairs[5] = replace(pairs[5], sources={**pairs[5].sources, "corruption": odd})
    verdict = scit.diagnose(engine(), pairs)
    assert call(verdict) == LATENT and verdict.check("spared", scit.Patch(segment="prompt")).n == 23


def test_a_quick_run_finds_the_few_pairs_that_have_a_control():
    pairs = easy_and_hard()[0]
    verdict = scit.diagnose(engine(), iter(pairs[:16] + bare(pairs[16:])), quick=True)
    assert verdict.check("beats", scit.Patch(source="same_answer")).n == 16


@cache
def easy_and_hard():
    easy, hard = ("balls", 240), ("balls[P=30..40]", 96)
    return [scit.make_pairs(*one, model=engine().model) for one in (easy, hard)]


def test_the_order_of_a_list_does_not_decide_a_quick_verdict():
    easy, hard = easy_and_hard()
    assert scit.diagnose(engine(), easy[:32] + hard, quick=True).no_call_kind == "incompetent"
    assert scit.diagnose(engine(), hard[:16] + easy, quick=True).segment == "latent"


def test_n_samples_a_list_by_the_seed_and_keeps_its_numbers():
    easy, _ = easy_and_hard()
    first, again, other = (scit.diagnose(engine(), easy, 20, seed) for seed in (0, 0, 1))
    numbers = list(first.pairs["pair"])
    assert len(numbers) == 20 and max(numbers) > 100 and first.to_dict() == again.to_dict()
    assert list(first.pairs["recipient"]) == [easy[number].recipient for number in numbers]
    assert numbers != list(other.pairs["pair"])
    with pytest.raises(InputError, match="whole number"):
        scit.diagnose(engine(), easy, 0)


def test_repeats_are_dropped_and_three_pairs_get_no_call():
    verdict = scit.diagnose(engine(), bare(easy_and_hard()[0][:3]) * 30)
    assert (verdict.no_call_kind, verdict.about["repeats"]) == ("too_few", 87)
    assert {check.n for check in verdict.checks} == {3}


def test_pairs_that_share_a_recipient_are_one_unit():
    easy = bare(easy_and_hard()[0])
    pairs = [
        Pair(
            a.recipient, b.source, a.candidates | {"counterfactual": b.candidates["counterfactual"]}
        )
        for a in easy[:4]
        for b in [b for b in easy if b.candidates["counterfactual"] != a.candidates["recipient"]][
            :8
        ]
    ]
    verdict = scit.diagnose(engine(), pairs)
    assert verdict.about["recipients"] == 4 and verdict.borderline
    assert verdict.checks[0].low == pytest.approx(0.510, abs=1e-3)  # Wilson, 4 of 4


def test_the_gate_says_what_solved_would_keep_and_solved_keeps_it():
    easy, hard = easy_and_hard()
    pairs = hard[:60] + easy[:40]
    below, selected = (scit.diagnose(engine(), pairs, solved=solved) for solved in (False, True))
    kept = selected.about["selection"]["kept"]
    assert f"about {kept} of these 100 pairs" in below.remedy and 36 <= kept <= 44
    assert below.summary().command == "scit.diagnose(model, pairs, solved=True)"
    request = below.about["request"] | {"subject": {"pairs": "my file"}}
    typed = replace(below, about=below.about | {"request": request})
    assert shlex.split(typed.summary().command)[4:] == ["--pairs", "my file", "--solved"]
    assert selected.solvable == kept / 100
    assert call(selected) == LATENT and selected.about["selection"]["tried"] == 100
    assert selected.competence == below.checks[0].value < 0.5
    oracle, first = selected.explain()[:2]
    assert "changes A and leaves B and C alone" in oracle
    assert f"{kept} solved pairs" in first and "100 tried" in first
    assert f"{selected.competence:.2f}" in first
    assert selected.rows.query("measure.str.startswith('clean')")["decoded_win"].all()


def test_solved_stops_at_n_and_the_battery_sees_only_solved_pairs():
    def solved(model, pairs, selection_pairs):
        both = model.decode([*pairs, *selection_pairs], [scit.Patch(segment=None)])
        return both.assign(state="", n=1, low=0, high=1, rate=both["target_win"].astype(float))

    mine = [Experiment("solved", solved, EXPERIMENTS["segments"].chart), "enlarged"]
    verdict = scit.diagnose(engine(), "balls[P=2..45]", 24, solved=True, experiments=mine)
    seen = verdict.to_dict()["selection"]
    assert seen["kept"] == verdict.rows["pair"].nunique() == 24
    assert seen["tried"] == verdict.rows["pair"].max() + 1 > 48 and verdict.layers == (2,)
    assert list(verdict.tables["solved"]["rate"]) == [1] * 48
    assert verdict.tables["enlarged"]["rate"].max() > 0.9
    again = digest(verdict.rows, json.loads(json.dumps(verdict.to_dict()))).judge()
    assert again.checks == verdict.checks


def test_quick_selects_only_as_many_solved_pairs_as_it_needs():
    verdict = scit.diagnose(engine(), "balls[P=2..30]", 512, solved=True, quick=True)
    assert call(verdict) == LATENT and verdict.about["selection"]["kept"] <= 128


def two_options(pairs):
    return [replace(p, options=tuple(p.candidates.values())) for p in bare(pairs)]


def test_two_options_are_scored_alone_under_rescaled_thresholds():
    verdict = scit.diagnose(engine(), two_options(easy_and_hard()[0][:48]))
    assert verdict.to_dict()["chance"] == 0.5 and verdict.segment == "latent"
    assert len(verdict.rows.filter(like="logp_").columns) == 2 and verdict.copying is None
    assert verdict.check("transfers", scit.Patch()).threshold == pytest.approx(13 / 15)


def test_a_guessers_lucky_pairs_get_no_call():
    """Half of the labels are swapped, so the kept pairs transfer although accuracy is chance."""
    pairs = two_options(easy_and_hard()[0][:120])
    for place in range(0, 120, 2):
        answers = pairs[place].candidates
        turned = dict(zip(answers, reversed(answers.values()), strict=True))
        pairs[place] = replace(pairs[place], candidates=turned)
    verdict = scit.diagnose(engine(), pairs, solved=True, full=True)
    assert verdict.about["selection"]["kept"] > 50 and verdict.no_call_kind == "incompetent"
    assert set(verdict.rows["measure"]) == {"clean", "clean oracle"} and not verdict.tables


def test_a_model_that_solves_nothing_gives_up_and_is_still_reported(tmp_path):
    verdict = scit.diagnose(engine(), "balls[P=60..70]", 2, solved=True)
    assert (verdict.about["selection"]["tried"], verdict.about["selection"]["kept"]) == (100, 0)
    assert verdict.status == "no_call" and scit.save_result(verdict, tmp_path).exists()


def test_a_no_call_says_what_was_learnt_and_the_battery_follows_the_stronger_segment():
    verdict = scit.diagnose(engine("tiny-natural"), n=48, experiments=["layer_groups"])
    assert verdict.headline == "No call: the latents do not transfer, and the prompt mostly does"
    assert verdict.summary().command == "scit routes --model tiny-natural --task balls"
    assert verdict.tables["layer_groups"]["patch"].str.startswith("prompt").all()
    written = verdict.check("decodes", scit.Patch(segment="prompt")).value
    assert f"the prompt cache's written rate is {written:.2f}, below" in verdict.no_call_reason
    assert not verdict.about["failed"] and not verdict.borderline


@pytest.mark.parametrize("broken, name", [("narrow", "narrowing"), ("run_battery", "battery")])
def test_a_failure_after_the_verdict_keeps_it_and_is_not_filed_as_not_run(
    monkeypatch, broken, name
):
    def fail(*args, **options):
        raise InputError("The scores are not finite.")

    monkeypatch.setattr(protocol, broken, fail)
    verdict = scit.diagnose(engine(), n=24, experiments=["segments"])
    assert call(verdict) == LATENT and not verdict.about["not_run"]
    assert verdict.about["failed"] == {name: "InputError: The scores are not finite."}
    assert "not finite" in repr(verdict) and bool(verdict.tables) == (name == "narrowing")


def test_a_verdict_says_when_it_strays_from_the_models_training():
    fewer = scit.diagnose(scit.load("tiny-latent-tail", steps=4), "balls[P=30..40]", n=8)
    assert "used 4 latents, and the model was trained with 6" in " ".join(fewer.explain())
    assert "P runs over 30..40" in fewer.about["outside_support"]


def test_a_model_without_latents_can_only_be_a_prompt_carrier():
    plain = replace(scit.load("tiny-prompt-prefix"), steps=0)
    limits = Thresholds(competence=0, teacher_forced=True)
    rows = scit.diagnose(plain, n=16, thresholds=limits, full=True, battery=False).rows
    assert rows.query("measure == 'latent kv'")["margin"].abs().max() < 1e-3
    assert not rows["hidden"].any() and rows["decoded_win"].isna().all()


@pytest.mark.parametrize("store, disk", [(2**20, 2**30), (2**23, 0)])
def test_a_staged_verdict_rolls_out_each_prompt_about_once_whatever_the_store_holds(store, disk):
    roomy, cramped = (
        scit.Engine(engine().model),
        scit.Engine(engine().model, None, store, disk_bytes=disk),
    )
    first, second = (scit.diagnose(one, n=48) for one in (roomy, cramped))
    assert [check.cells() for check in first.checks] == [check.cells() for check in second.checks]
    assert cramped.store.computed <= 1.2 * roomy.store.computed


def test_advice_is_a_command_only_where_that_would_run_the_same_thing():
    stock, hooked = engine().model, scit.load("tiny-latent-tail")
    hooked.projection.register_forward_hook(lambda module, inputs, output: output)
    mine = Experiment("mine", EXPERIMENTS["segments"].function, EXPERIMENTS["segments"].chart)

    def advice(model, task="balls", **options):
        return scit.diagnose(model, task, 4, **options).summary().command

    command = "scit run --model tiny-latent-tail --task balls --n 128"
    assert advice(stock) == command
    assert advice(stock, experiments="heads") == f"{command} --experiment heads"
    python = "scit.diagnose(model, task, n=128"
    assert advice(hooked) == advice(stock, replace(get_task("balls"), name="tank")) == f"{python})"
    assert advice(stock, experiments=[mine]) == f"{python}, experiments=experiments)"
    low = advice(hooked, thresholds=Thresholds(competence=0))
    assert low == f"{python}, thresholds=scit.Thresholds(competence=0))"


def test_without_a_task_a_model_is_tested_on_what_it_was_taught():
    verdict = scit.diagnose(scit.load("tiny-chain"), n=16)
    assert verdict.about["task"].startswith("chain") and verdict.competent
    assert scit.diagnose(engine(), n=1).about["task"] == "balls"


def test_full_and_quick_do_not_go_together():
    with pytest.raises(InputError, match="choose one"):
        scit.diagnose(engine(), full=True, quick=True)


def test_no_recipient_both_chooses_a_region_and_confirms_it(monkeypatch):
    made, chose, narrow = scit.make_pairs("balls", 24, model=engine().model), [], protocol.narrow
    twins = [
        Pair(p.recipient, p.get("donor").text, p.candidates | swap)
        for p in made
        for swap in [
            {"counterfactual": p.candidates["donor"], "donor": p.candidates["counterfactual"]}
        ]
    ]
    pairs = [*made, *twins]

    def noted(engine, selection, *rest):
        chose.extend(pair.recipient for pair in selection)
        return narrow(engine, selection, *rest)

    monkeypatch.setattr(protocol, "narrow", noted)
    verdict = scit.diagnose(engine(), pairs, full=True, battery=False)
    layers = verdict.rows[verdict.rows["key"].str.contains("layers")]
    confirmed = {pairs[number].recipient for number in layers["pair"]}
    assert len(chose) == 16 and len(confirmed) == 16 and not confirmed & set(chose)
    clean = verdict.rows[verdict.rows["measure"] == "clean"].sort_values("pair")
    direct = engine().interchange(pairs, [scit.Patch(segment=None)])
    assert list(clean["logp_counterfactual"]) == pytest.approx(
        list(direct["logp_counterfactual"]), abs=1e-3
    )


@pytest.mark.parametrize("others", [0, 2])
def test_a_recipient_with_most_of_the_pairs_confirms_and_never_chooses(others):
    first, *rest = scit.make_pairs("balls", 60, model=engine().model)
    own = first.candidates["recipient"]
    pairs = [
        Pair(first.recipient, p.source, {"counterfactual": answer, "recipient": own})
        for p in {p.source: p for p in rest[2:]}.values()
        if (answer := p.candidates["counterfactual"]) != own
    ][:36]
    verdict = scit.diagnose(engine(), [*pairs, *rest[:others]], full=True, battery=False)
    layers = verdict.rows[verdict.rows["key"].str.contains("layers")]
    assert verdict.segment == "latent" and not verdict.about["failed"]
    assert set(layers["pair"]) == set(range(36 if others else 0))
    assert ("narrowing" in verdict.about["not_run"]) == (not others)
