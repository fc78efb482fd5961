"""From a model to a verdict, on models whose carrier was planted."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch

import scit
from scit import InputError, Pair, Thresholds
from scit.models.scratch import scratch_model
from scit.pairs.tasks import get_task
from scit.rules.digests import digest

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


@pytest.mark.parametrize("task, seed", [("balls", 0), ("books", 1), ("coins", 2**31)])
def test_the_default_model_is_called_latent_tail_with_full_necessity(task, seed):
    verdict = scit.diagnose(engine(), task, seed=seed)
    assert call(verdict) == LATENT and not verdict.borderline and not verdict.wanted
    assert "prompt v" not in set(verdict.rows["measure"])
    assert set(verdict.rows.groupby("measure").size()) == {128}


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
    fast, slow = (scit.diagnose(engine(), n=256, quick=quick) for quick in (True, False))
    assert call(fast) == call(slow) and fast.about["n_used"] < slow.about["n_used"] == 256
    both = fast.rows.merge(slow.rows, on=["measure", "pair"])
    assert len(both) == len(fast.rows) and (both["margin_x"] - both["margin_y"]).abs().max() < 1e-3


def test_quick_takes_every_pair_when_a_rate_sits_on_its_threshold():
    verdict = scit.diagnose(engine(), n=100, quick=True, thresholds=Thresholds(floor=0.97))
    assert verdict.about["n_used"] == 100 and verdict.borderline


def test_own_pairs_get_four_candidates_and_list_the_controls_that_they_lack():
    verdict = scit.diagnose(engine(), bare(scit.make_pairs("books", 30)), full=True, battery=False)
    assert call(verdict) == LATENT and verdict.about["task"] == "own pairs"
    assert verdict.rows.filter(like="logp_").notna().sum(axis=1).min() >= 4
    assert "no source 'same_answer'" in verdict.about["not_run"]["latent kv, from same_answer"]
    confirming = verdict.rows.query("measure == 'latent v, layers 2'")["pair"]
    assert list(confirming) == list(range(10, 30))


def test_unaligned_own_pairs_give_latent_evidence_and_no_call():
    pairs = bare(scit.make_pairs("balls", 30))
    pairs[3] = replace(pairs[3], source=pairs[3].source.replace(" now", ""))
    verdict = scit.diagnose(engine(), pairs)
    assert verdict.no_call_kind == "incomplete" and "latent kv" in set(verdict.rows["measure"])
    assert "Pair 3: The prompt has 30 tokens in the recipient and 29" in verdict.explain()[1]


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


def test_full_and_quick_do_not_go_together():
    with pytest.raises(InputError, match="choose one"):
        scit.diagnose(engine(), full=True, quick=True)
