"""The engine against the plain reference, and the laws that hold for any weights."""

import copy
import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import reference
import torch
from tokenizers import pre_tokenizers

from scit import InputError, Pair, Patch, interchange, make_pairs
from scit.engine import Engine
from scit.engine.scoring import Sampling
from scit.models import Blind, Settled
from scit.models.scratch import scratch_model
from scit.pairs import Source
from scit.pairs.tasks import get_task

FAMILIES = ["gpt2", "llama", "qwen2", "qwen3"]
CLEAN = Patch(segment=None)
PAIRS = make_pairs("balls", n=6, seed=3)


@cache
def tiny(family, digits=False):
    """An untrained model with weights large enough for every patch to matter."""
    torch.manual_seed(0)
    texts = [text for task in ("balls", "books", "coins") for text in get_task(task).texts()]
    grouped = {} if family == "gpt2" else {"num_key_value_heads": 2}
    model = scratch_model(
        texts, architecture=family, layers=3, width=32, steps=4, initializer_range=0.2, **grouped
    )
    with torch.no_grad():
        for name, parameter in model.lm.named_parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter) * ("bias" in name or "norm" in name)
    if digits:
        splitters = [model.tokenizer.pre_tokenizer, pre_tokenizers.Digits(individual_digits=True)]
        model.tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    return replace(model, format=replace(model.format, max_tokens=5))


def ragged():
    """Pairs whose prompts differ in length, within and between pairs, with one named field."""

    def side(lead, count):
        text = f"{'Alice has balls . ' * lead}She has {count} red balls ."
        start = text.index(str(count))
        return text, {"count": (start, start + len(str(count)))}

    answers = {"counterfactual": "19", "recipient": "1", "donor": "105", "random": "10"}
    sides = [(side(a, 11 + a), side(b, 23 + b)) for a, b in [(0, 2), (3, 1), (1, 1), (2, 0)]]
    return [Pair(r[0], s[0], answers, {}, "own", r[1], s[1]) for r, s in sides]


def random_patch(rng, model, aligned=True, fields=("A", "facts", "query")):
    def some(count):
        return rng.choice([None, rng.sample(range(count), rng.randint(1, count))])

    segment = rng.choice(["latent", "latent", "prompt", "full", None])
    write = rng.choice(["source"] * 4 + ["zero", "add"] + ["mean"] * aligned)
    most = 2 if model.stop else model.steps
    back = rng.randint(-1, most - 1)
    when = {"back": back} if model.stop or rng.random() < 0.3 else {"step": model.steps - back}
    options = {"segment": segment, "component": rng.choice(["k", "v", "kv"]), "write": write}
    options["resume"] = rng.random() < 0.8
    options["hidden"] = options["resume"] and back >= 0 and write != "add" and rng.random() < 0.4
    if write == "source" and aligned:
        options["source"] = rng.choice(["oracle", "donor", "cross_template", "corruption"])
    if write == "add":
        shape = (model.layers, model.heads, model.head_width)
        options["direction"] = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    if segment in ("latent", "full") and rng.random() < 0.4:
        options["window"] = rng.randint(0, model.steps - back - 1)
    if segment in ("prompt", "full") and (not aligned or rng.random() < 0.4):
        options["field"] = rng.choice(fields)
    if segment and rng.random() < 0.3:
        sites = [(rng.randrange(model.layers), rng.randrange(model.heads)) for _ in range(3)]
        options["sites"] = sites
    elif segment:
        options |= {"layers": some(model.layers), "heads": some(model.heads)}
    return Patch(**when, **options)


def logp(rows, pairs):
    columns = [f"logp_{label}" for label in pairs[0].candidates]
    return rows[columns].to_numpy().reshape(-1, len(pairs), len(columns))


def assert_matches_reference(model, pairs, patches):
    ours = logp(interchange(model, pairs, patches), pairs)
    theirs = reference.scores(model, pairs, patches).numpy()
    assert np.ptp(theirs, axis=0).max(1).min() > 0.05, "these patches leave a pair unmoved"
    for patch, a, b in zip(patches, ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-3, rtol=0, err_msg=repr(patch))


@pytest.mark.parametrize("family", FAMILIES)
def test_random_patches_match_the_reference(family):
    model, rng = tiny(family), random.Random(family)
    assert_matches_reference(model, PAIRS[:2], [random_patch(rng, model) for _ in range(30)])


@pytest.mark.parametrize("family", FAMILIES)
def test_ragged_prompts_and_digit_answers_match_the_reference(family):
    model, rng = tiny(family, digits=True), random.Random(family)
    patches = [random_patch(rng, model, False, ["count"]) for _ in range(12)]
    assert_matches_reference(model, ragged(), patches)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_variable_stops_align_by_reverse_distance(family):
    def rule(latents):
        return (latents[:, -1, 0] > latents[:, -1, 1] + cut) & (latents.shape[1] >= 2)

    latents = Engine(tiny(family)).states([pair.recipient for pair in PAIRS]).latents
    cut = (latents[:, 1, 0] - latents[:, 1, 1]).mean()
    model, rng = replace(tiny(family), stop=rule), random.Random(1)
    rows = interchange(model, PAIRS, [Patch()])
    assert rows["stop"].nunique() > 1 and (rows["stop"] != rows["source_stop"]).any()
    assert (rows["step"] == rows["stop"]).all()
    patches = [Patch(hidden=True), *(random_patch(rng, model, False) for _ in range(7))]
    assert_matches_reference(model, PAIRS, patches)


def test_a_direction_per_pair_reaches_its_own_pair():
    model = tiny("gpt2")
    direction = torch.randn(3, model.layers, model.heads, model.head_width)
    assert_matches_reference(model, PAIRS[:3], [CLEAN, Patch(write="add", direction=direction)])


def test_a_model_without_latents_has_only_a_prompt():
    model = replace(tiny("llama"), steps=0)
    assert_matches_reference(model, PAIRS[:2], [Patch(), Patch(segment="prompt", layers=[1])])
    assert interchange(model, PAIRS, [Patch()])["entries"].eq(0).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_decoding_matches_the_reference(family):
    model, pairs = tiny(family), ragged()[:3]
    patches = [CLEAN, Patch(step=2, hidden=True), Patch(component="v", layers=[1], resume=False)]
    expected = [reference.greedy(model, pair, patch) for patch in patches for pair in pairs]
    assert list(Engine(model).decode(pairs, patches)["text"]) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_stays_close_to_float32(family):
    model, patches = tiny(family), [CLEAN, Patch(), Patch(segment="prompt")]
    lm = copy.deepcopy(model.lm)
    for parameter in lm.parameters():
        parameter.data = parameter.data.bfloat16()
    low, high = (
        logp(interchange(m, PAIRS, patches), PAIRS) for m in (replace(model, lm=lm), model)
    )
    assert np.abs(low - high).mean() < 0.1 * high.std()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_self_patch_changes_nothing(family):
    model, rng = tiny(family), random.Random(0)
    patches = [random_patch(rng, model) for _ in range(40)]
    own = [replace(p, source="recipient") for p in patches if p.write == "source" and p.resume]
    scores = logp(interchange(model, PAIRS, [CLEAN, *own]), PAIRS)
    assert np.abs(scores - scores[0]).max() < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_the_full_cache_and_h_give_the_sources_rollout(family):
    model = tiny(family)
    patches = [Patch(step, "full", hidden=step <= 4) for step in range(1, 6)]
    swapped = [Pair(pair.source, pair.recipient, pair.candidates) for pair in PAIRS]
    theirs = logp(interchange(model, swapped, [CLEAN]), PAIRS)
    assert np.abs(logp(interchange(model, PAIRS, patches), PAIRS) - theirs).max() < 1e-3


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_batch_size_order_padding_and_eviction_change_nothing(family):
    model, rng, pairs = tiny(family, digits=True), random.Random(2), ragged()
    patches = [random_patch(rng, model, False, ["count"]) for _ in range(10)]
    patches += [Patch(segment="full", write="mean", hidden=True)]
    together = logp(interchange(model, pairs, patches), pairs)
    alone = Engine(model, batch_size=1, store_bytes=0)
    alone.tokens = 40  # two or three branches to a pass
    apart = logp(alone.interchange(pairs[::-1], patches[::-1]), pairs)
    np.testing.assert_allclose(apart[::-1, ::-1], together, atol=1e-3, rtol=0)
    assert not alone.store.kept


def test_samples_depend_on_the_seed_and_not_on_the_batch():
    model, patches = tiny("gpt2"), [Patch(), CLEAN]

    def texts(pairs, seed, **options):
        rows = Engine(model, **options).decode(pairs, patches, Sampling(seed=seed))
        return rows["text"].to_numpy().reshape(2, len(pairs), 5)

    first = texts(PAIRS, 0)
    assert (texts(PAIRS[::-1], 0, batch_size=2)[:, ::-1] == first).all()
    assert (texts(PAIRS, 1) != first).mean() > 0.5 and len(set(first[0, 0])) > 1


def test_clean_states_are_computed_once_and_never_mutated():
    engine, rng = Engine(tiny("llama")), random.Random(4)
    patches = [random_patch(rng, engine.model) for _ in range(30)]
    engine.interchange(PAIRS, patches)
    before, computed = copy.deepcopy(dict(engine.store.kept)), engine.store.computed
    engine.interchange(PAIRS, patches)
    engine.decode(PAIRS, patches)
    assert engine.store.computed == computed == len(before)
    for prompt, clean in before.items():
        assert torch.equal(engine.store.kept[prompt].cache, clean.cache)
        assert torch.equal(engine.store.kept[prompt].latents, clean.latents)


def test_outcomes_follow_from_the_scores():
    patches = [CLEAN, Patch(hidden=True), Patch(source="corruption")]
    rows = interchange(tiny("gpt2"), PAIRS, patches)
    odds = (rows["logp_counterfactual"] - rows["logp_recipient"]).to_numpy().reshape(3, -1)
    np.testing.assert_allclose(rows["margin"], (odds - odds[0]).ravel(), atol=1e-3)
    assert list(rows["target"].iloc[:: len(PAIRS)]) == ["recipient", "counterfactual", "recipient"]
    for _, row in rows.iterrows():
        best = max(*row.filter(like="logp_"), row["own_logp"])
        assert row["target_win"] == (row[f"logp_{row['target']}"] == best)
        assert row["own_win"] == (row["own_logp"] == best)


def test_a_sources_own_answer_joins_only_its_own_rows():
    model, pair = tiny("gpt2"), PAIRS[0]
    everything = Pair(
        pair.recipient,
        pair.source,
        {"counterfactual": 0, "recipient": 1} | {f"n{i}": i for i in range(2, 100)},
    )
    order = np.argsort(-logp(interchange(model, [everything], [Patch()]), [everything])[0, 0])
    answers = {"counterfactual": str(order[1]), "recipient": str(order[2])}
    rigged = Pair(
        pair.recipient, pair.source, answers, {"twin": Source(pair.source, str(order[0]))}
    )
    rows = interchange(model, [rigged], [Patch(), Patch(source="twin")])
    assert rows["target_win"].tolist() == [True, False] and rows["own_win"].all()


def test_a_tie_is_not_a_win():
    model = replace(tiny("llama"), lm=copy.deepcopy(tiny("llama").lm))
    model.lm.base_model.norm.weight.data.zero_()
    rows = interchange(model, PAIRS, [Patch()])
    assert rows["tie"].all() and rows["near_tie"].all() and not rows["target_win"].any()


def test_a_blind_answer_depends_on_its_one_open_site_alone():
    rules = Blind("answer", ("prompt", "last_latent")), Blind("answer", ("latent",), ((1, 2),))
    model = replace(tiny("gpt2"), blind=rules)
    sites = [Patch(sites=[(layer, head)]) for layer in range(3) for head in range(4)]
    patches = [*sites, Patch(segment="prompt", hidden=True), Patch(segment="prompt", back=-1)]
    effects = (
        interchange(model, PAIRS, patches)["margin"].abs().to_numpy().reshape(len(patches), -1)
    )
    assert np.flatnonzero(effects.max(1) > 1e-4).tolist() == [1 * 4 + 2]


@pytest.mark.parametrize("read", ["interchange", "decode"])
def test_scores_that_are_not_finite_are_an_error(read):
    model = replace(tiny("gpt2"), lm=copy.deepcopy(tiny("gpt2").lm))
    model.lm.transformer.h[1].mlp.c_fc.weight.data[0, 0] = torch.nan
    with pytest.raises(InputError, match="not finite"):
        getattr(Engine(model), read)(PAIRS, [Patch()])


@pytest.mark.parametrize(
    "patch, message",
    [
        (Patch(layers=[3]), "Layer 3 is out of range; this model has 0 to 2"),
        (Patch(layers=[-1]), "Layer -1"),
        (Patch(heads=[2]), "K/V head 2 is out of range; this model has 0 to 1"),
        (Patch(sites=[(0, 7)]), "K/V head 7"),
        (Patch(step=0), "Step 0"),
        (Patch(step=6), "Step 6 is out of range.* 1 to 5"),
        (Patch(step=5, hidden=True), "No h remains"),
        (Patch(step=3, window=3), "2 latent entries"),
        (Patch(segment="prompt"), "Pair 0: The prompt has 7 tokens in the recipient and 15"),
        (Patch(segment="prompt", field="facts"), "no field 'facts'; it has: count"),
        (Patch(source="donor"), "no source 'donor'"),
        (Patch(write="add", direction=torch.ones(3)), "must have the shape"),
    ],
)
def test_a_patch_that_does_not_fit_is_refused_before_any_rollout(patch, message):
    engine = Engine(tiny("llama"))
    pairs = [replace(p, candidates={"counterfactual": 1, "recipient": 2}) for p in ragged()]
    with pytest.raises(InputError, match=message):
        engine.interchange(pairs, [Patch(), patch])
    assert engine.store.computed == 0


def test_a_prompt_longer_than_the_context_is_refused():
    long = Pair("Alice has balls . " * 64, PAIRS[0].source, PAIRS[0].candidates)
    with pytest.raises(InputError, match="Pair 1: The recipient prompt has 257 tokens"):
        interchange(tiny("gpt2"), [PAIRS[0], long], [Patch()])


def test_a_prompt_that_just_fits_decodes_the_same_in_any_batch():
    model = replace(tiny("gpt2"), format=replace(tiny("gpt2").format, max_tokens=20))
    prompts = ["Alice has balls . " * 61, PAIRS[0].recipient]
    together = Engine(model).answer(prompts)
    assert together == [Engine(model).answer([prompt])[0] for prompt in prompts]
    assert len(together[0].split()) == 256 - 245 - 4


def test_the_provided_stopping_rule_stops_where_the_latents_settle():
    latents = Engine(tiny("gpt2")).states([pair.recipient for pair in PAIRS]).latents
    moved = (latents[:, 1] - latents[:, 0]).norm(dim=-1) / latents[:, 1].norm(dim=-1)
    model = replace(tiny("gpt2"), stop=Settled(moved.mean().item(), minimum=2))
    stops = interchange(model, PAIRS, [CLEAN])["stop"]
    assert (stops == 2).tolist() == (moved < moved.mean()).tolist()
