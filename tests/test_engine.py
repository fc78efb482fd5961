"""The engine against the plain reference, and the laws that hold for any weights."""

import copy
import random
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from peft import LoraConfig, inject_adapter_in_model
from tokenizers import pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import scit
from scit import InputError, Pair, Patch, interchange, make_pairs
from scit.basics import NotApplicable
from scit.battery.selection import solved_pairs, start_pairs
from scit.engine import Case, Engine, requests, scoring, store
from scit.engine.scoring import Sampling
from scit.models import Blind, Format, Settled, kernels
from scit.models.backbones import Backbone
from scit.models.scratch import scratch_model
from scit.models.steps import Gaussian, OnToken, Pause, PerProblem, Soft, Written
from scit.pairs import Source
from scit.pairs.tasks import get_task
from scit.patching import from_key, from_row
from scit.study.sample import Sample, sample_of

GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
WINDOWED = GROUPED | {"sliding_window": 6}
MIXED = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
HALF = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
ARCHITECTURES = {
    "gpt2": {},
    "llama": GROUPED,
    "qwen2": WINDOWED | MIXED | {"use_sliding_window": True},
    "qwen3": GROUPED,
    "gpt_neox": {"rope_parameters": HALF},
    "mistral": WINDOWED,
    "gemma2": WINDOWED | MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": WINDOWED | MIXED | {"query_pre_attn_scalar": 4},
    "phi3": {"num_key_value_heads": 2, "sliding_window": 9, "rope_parameters": HALF},
    "olmo2": {"num_key_value_heads": 2},
    "cohere": {"num_key_value_heads": 2, "logit_scale": 0.5},  # has no line of code in scit
}
FAMILIES = ["gpt2", "llama", "gemma2"]
CLEAN = Patch(segment=None)
PYTHIA_ROUNDING = 5e-3  # its logits lie near 1,000, where float32 counts in steps of 1e-4
PAIRS = make_pairs("balls", n=6, seed=3)


@cache
def tiny(family, digits=False):
    """An untrained model with weights large enough for every patch to matter."""
    torch.manual_seed(0)
    texts = [text for task in ("balls", "books", "coins") for text in get_task(task).texts()]
    model = scratch_model(texts, layers=3, width=32, steps=4)
    shape = {"num_hidden_layers": 3, "hidden_size": 32, "num_attention_heads": 4}
    shape |= {"intermediate_size": 48, "max_position_embeddings": 256, "initializer_range": 0.2}
    shape |= {"vocab_size": model.lm.config.vocab_size}
    shape |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = AutoConfig.for_model(family, **shape, **copy.deepcopy(ARCHITECTURES[family]))
    lm = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in lm.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    if digits:
        splitters = [model.tokenizer.pre_tokenizer, pre_tokenizers.Digits(individual_digits=True)]
        model.tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    return replace(model, lm=lm, format=replace(model.format, max_tokens=5))


def copied(family, digits=False):
    model = tiny(family, digits)
    return replace(model, lm=copy.deepcopy(model.lm))


def ragged():
    """Pairs whose prompts differ in length, within and between pairs, with one named field."""

    def side(lead, count):
        text = f"{'Alice has balls . ' * lead}She has {count} red balls ."
        start = text.index(str(count))
        return text, {"count": (start, start + len(str(count)))}

    answers = {"counterfactual": "19", "recipient": "1", "donor": "105", "random": "10"}
    sides = [(side(a, 11 + a), side(b, 23 + b)) for a, b in [(0, 2), (3, 1), (1, 1), (2, 0)]]
    return [Pair(r[0], s[0], answers, {}, "own", r[1], s[1]) for r, s in sides]


def random_part(rng, model, aligned, fields, closing):
    def some(count):
        return rng.choice([None, rng.sample(range(count), rng.randint(1, count))])

    segment = rng.choice(["latent", "latent", "prompt", "full", None])
    write = rng.choice(["source"] * 4 + ["zero", "add", "mean", "noise"])
    options, most = {"segment": segment, "write": write}, 2 if model.stop else model.steps
    residual = segment and write != "mean" and rng.random() < 0.25
    back = -1 if residual else rng.randint(-1, most - 1)
    entries = most - back - 1
    if residual:
        options |= {"component": "residual", "layers": some(model.layers) or 1}
    else:
        options |= {"back": back} if rng.random() < 0.5 else {"step": entries + 1}
        options["component"] = rng.choice(["k", "v", "kv"])
        options["resume"] = not closing or rng.random() < 0.8
        options["once"] = bool(segment) and options["resume"] and rng.random() < 0.3
        fed = options["resume"] and back >= 0 and not (segment and write == "add")
        options["hidden"] = fed and rng.random() < (0.4 if segment else 0.9)
        options["hold"] = options["hidden"] and rng.random() < 0.3
        if segment and rng.random() < 0.3:
            options["sites"] = [(rng.randrange(3), rng.randrange(model.heads)) for _ in range(3)]
        elif segment:
            options |= {"layers": some(model.layers), "heads": some(model.heads)}
    if write == "source":
        others = ["donor", "cross_template", "corruption"] * aligned
        options["source"] = rng.choice(["oracle", "oracle", "recipient", *others])
        options["align"] = rng.choice(["stop", "start", "stretch"])
    elif write == "add":
        entry = segment and not residual
        shape = (model.layers, model.heads, model.head_width) if entry else (model.width,)
        options["direction"] = np.random.default_rng(rng.randrange(9)).normal(size=shape)
    elif write == "noise":
        options["seed"] = rng.randrange(3)
    if segment in ("latent", "full") and entries and rng.random() < 0.5:
        options["latents"] = [rng.randint(1, entries) * rng.choice([1, -1]) for _ in range(2)]
    elif segment in ("latent", "full") and not residual and rng.random() < 0.5:
        options["window"] = rng.randint(0, entries)
    if segment in ("prompt", "full") and rng.random() < 0.4:
        options["tokens"] = [rng.randint(-6, 5) for _ in range(2)]
    elif segment in ("prompt", "full") and (not aligned or rng.random() < 0.5):
        options["field"] = rng.choice(fields)
    return Patch(**options)


def random_patch(rng, model, aligned=True, fields=("A", "facts", "query")):
    """A single patch, or a sum of two or three."""
    count = rng.choice([1, 1, 2, 3])
    return sum(random_part(rng, model, aligned, fields, count == 1) for _ in range(count))


def logp(rows, pairs):
    columns = [f"logp_{label}" for label in pairs[0].candidates]
    return rows[columns].to_numpy().reshape(-1, len(pairs), len(columns))


def assert_matches_reference(model, pairs, patches):
    ours = logp(interchange(model, pairs, patches), pairs)
    theirs = reference.scores(model, pairs, patches).numpy()
    assert np.ptp(theirs, axis=0).max(1).min() > 0.05, "these patches leave a pair unmoved"
    for patch, a, b in zip(patches, ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-3, rtol=0, err_msg=repr(patch))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_random_patches_match_the_reference(family):
    model, rng = tiny(family), random.Random(family)
    assert_matches_reference(model, PAIRS[:2], [random_patch(rng, model) for _ in range(28)])


def assert_ragged_patches_match(model, seed, count=8):
    rng, moved = random.Random(seed), Patch(step=2, segment="full", field="count")
    patches = [moved, *(random_patch(rng, model, False, ["count"]) for _ in range(count))]
    assert_matches_reference(model, ragged()[:2], patches)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_every_architecture_matches_its_own_forward_on_ragged_prompts(family):
    assert_ragged_patches_match(tiny(family, digits=True), family)


def test_pythia_matches_its_own_forward_on_real_weights():
    lm = AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-70m", dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained("EleutherAI/pythia-70m").backend_tokenizer
    # Every token is mixed in: a tenth and an eleventh can tie to within rounding, and then swap.
    model = scit.LatentModel(lm, tokenizer, Format((187,), (187,), 0), 3, Soft(top=2**16))
    moved = Patch(2, "full", field="count", layers=(0, 1, 2))
    patches = [CLEAN, moved + Patch(3, None, hidden=True), Patch(None, "latent", "residual", 2)]
    ours = logp(interchange(model, ragged()[:2], patches), ragged()[:2])
    theirs = reference.scores(model, ragged()[:2], patches).numpy()
    np.testing.assert_allclose(ours, theirs, atol=PYTHIA_ROUNDING, rtol=0)
    assert np.abs(theirs[1:] - theirs[0]).max((1, 2)).min() > 5 * PYTHIA_ROUNDING


def hooked(lm):
    block = lm.transformer.h[1]
    block.register_forward_hook(lambda module, given, out: out.flip(-1))
    block.attn.c_attn.register_forward_pre_hook(lambda module, given: (2 * given[0],))
    lm.transformer.wte.register_forward_hook(lambda module, given, out: out + 0.1)
    lm.lm_head.register_forward_hook(lambda module, given, out: out.roll(1, -1))


def subclassed(lm):
    class Flipped(type(lm.transformer.h[0].mlp)):
        def forward(self, x):
            return -5 * super().forward(x)

    lm.transformer.h[0].mlp.__class__ = Flipped


def replaced(lm):
    lm.transformer.h[0].mlp.act, lm.transformer.h[2].mlp = torch.nn.ReLU(), torch.nn.Identity()


def adapted(lm):
    targets = {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}
    inject_adapter_in_model(LoraConfig(r=2, init_lora_weights=False, **targets), lm)


@pytest.mark.parametrize("change", [hooked, subclassed, replaced, adapted])
def test_a_modified_model_is_run_as_modified(change):
    model = copied("gpt2", digits=True)
    before = interchange(model, ragged(), [CLEAN])["logp_donor"]
    change(model.lm)
    assert (interchange(model, ragged(), [CLEAN])["logp_donor"] - before).abs().max() > 0.1
    assert_ragged_patches_match(model, change.__name__, 4)


def last_token_only(module, given, out):
    out[:, -1] *= 3


@pytest.mark.parametrize(
    "hook", [last_token_only, lambda module, given, out: out + torch.randn_like(out)]
)
def test_a_model_that_cannot_be_run_exactly_is_refused_with_the_cause(hook):
    model = copied("llama")
    model.lm.model.layers[1].mlp.register_forward_hook(hook)
    with pytest.raises(InputError, match=r"from layer 1.*a hook on model.layers.1.mlp"):
        Engine(model)
    assert model.lm.config._attn_implementation == "eager"
    assert not any("forward" in vars(module) for module in model.lm.modules())


def test_offloaded_weights_and_attention_in_both_directions_are_refused():
    model = copied("llama")
    model.lm.model.layers[2].to("meta")
    with pytest.raises(InputError, match="offloaded"):
        Engine(model)
    model = copied("llama")
    model.lm.config.is_causal = False
    with pytest.raises(InputError, match="both directions"):
        Engine(model)


class Noisy(torch.nn.Module):
    def forward(self, hidden):
        return hidden + torch.randn_like(hidden)


STEPS = {
    "identity": lambda: {"projection": torch.nn.Identity()},
    "pause": lambda: {"projection": Pause(32, 4)},
    "soft": lambda: {"projection": Soft(3, 2.0), "stop": PerProblem(lambda q: 2 + len(q) % 3)},
    "gaussian": lambda: {"projection": Gaussian(32, 16), "seed": 5},
    "noisy": lambda: {"projection": Noisy()},
}


@pytest.mark.parametrize("kind", STEPS)
def test_every_kind_of_step_matches_the_reference_and_ignores_a_self_patch(kind):
    torch.manual_seed(0)
    model = replace(tiny("llama", digits=True), **STEPS[kind]())
    assert_ragged_patches_match(model, kind, 5)
    own = Patch(1, "full", hidden=True, source="recipient")
    assert interchange(model, ragged(), [own])["margin"].abs().max() < 1e-3


def test_a_stop_token_ends_each_rollout_where_the_reference_does():
    model = replace(tiny("llama"), projection=Soft(), steps=9, stop=OnToken(range(40), 1.0))
    with torch.no_grad():
        expected = [reference.clean(model, pair.recipient).stop for pair in PAIRS]
    assert Engine(model).stops(PAIRS).tolist() == expected and len(set(expected)) > 2


def varying(family, steps=4):
    return replace(
        tiny(family), steps=steps, stop=PerProblem(lambda q: 2 + sum(q.encode()) % 30 % (steps - 1))
    )


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_variable_stops_align_by_reverse_distance(family):
    model, rng, pairs = varying(family), random.Random(family), PAIRS[:4]
    rows = interchange(model, pairs, [Patch()])
    assert rows["stop"].nunique() > 1 and (rows["stop"] != rows["source_stop"]).any()
    assert (rows["step"] == rows["stop"]).all()
    patches = [Patch(hidden=True), *(random_patch(rng, model, False) for _ in range(9))]
    assert_matches_reference(model, pairs, patches)


def test_long_uneven_rollouts_take_whole_replacements_and_skip_what_lies_past_a_stop():
    model, pairs = varying("llama", 24), ragged()
    every = Patch(1, None, hidden=True, hold=True)
    patches = [replace(every, write=write) for write in ("mean", "noise")]
    patches += [replace(every, align="stretch"), Patch(back=-1, align="stretch")]
    middle = int(np.median(Engine(model).stops(pairs)))
    late = [Patch(middle + 1, None, resume=False), Patch(middle + 1, hidden=True) + Patch(2)]
    with pytest.raises(NotApplicable, match="out of range|No h remains"):
        Engine(model).replies(pairs, late)
    patches += late
    texts = Engine(model).replies(pairs, patches, past_stop="skip")["text"]
    assert list(texts) == [reference.greedy(model, pairs, i, p) for p in patches for i in range(4)]


def stopping_on_a_token():
    """A model whose stop depends on what it is thinking, so that a patch can move it."""
    return replace(tiny("llama"), projection=Soft(), steps=9, stop=OnToken(range(45)))


def passes_during(monkeypatch, work):
    """How many tokens each pass through the layers takes."""
    sizes, run = [], Backbone.run
    with monkeypatch.context() as patched:
        patched.setattr(
            Backbone,
            "run",
            lambda self, x, *rest: sizes.append(x[..., 0].numel()) or run(self, x, *rest),
        )
        work()
    return sizes


def test_a_rollout_that_decides_its_stop_again_matches_the_reference():
    model, options = stopping_on_a_token(), {"align": "start", "restop": True}
    patches = [
        Patch(segment=segment, hidden=hidden, share=share, **options)
        for segment, hidden in [
            ("prompt", False),
            ("latent", False),
            (None, True),
            ("latent", True),
        ]
        for share in (0, 0.6, 1)
    ]
    patches += [Patch(1, "prompt", once=True, restop=True), Patch(hidden=True, restop=True)]
    patches += [Patch(1, "prompt", layers=1) + Patch(hidden=True, write="noise", restop=True)]
    assert_matches_reference(model, PAIRS[:4], patches)
    with torch.no_grad():
        moved = [len(reference.Patched(model, PAIRS, i, patches[0]).latents) for i in range(4)]
    assert moved != Engine(model).stops(PAIRS[:4]).tolist()


def test_with_a_new_stop_the_whole_cache_and_h_give_the_sources_rollout_at_any_step():
    engine = Engine(stopping_on_a_token())
    pairs = [Pair(a.recipient, b.recipient, a.candidates) for a in PAIRS for b in PAIRS[:3]]
    swapped = [Pair(pair.source, pair.recipient, pair.candidates) for pair in pairs]
    longer = engine.stops(pairs) - engine.stops(swapped)
    assert longer.min() < 0 < longer.max()
    whole = Patch(segment="full", hidden=True, align="start", restop=True)
    patches = [replace(whole, share=share) for share in (0, 0.3, 0.7, 1)]
    theirs = logp(engine.interchange(swapped, [CLEAN]), pairs)
    assert np.abs(logp(engine.interchange(pairs, patches), pairs) - theirs).max() < 1e-3


def test_held_vectors_are_fed_in_one_pass(monkeypatch):
    engine, held = Engine(varying("llama", 24)), Patch(1, None, hidden=True, hold=True)
    patch = Patch(1, "prompt") + held + Patch(back=-1, segment="prompt", source="recipient")
    engine.interchange(PAIRS, [Patch()])
    sizes = passes_during(monkeypatch, lambda: engine.interchange(PAIRS, [patch]))
    assert len(sizes) == 2 and sizes[0] == engine.stops(PAIRS).sum()  # and then the answers


def test_a_recording_holds_what_the_reference_computes():
    model, pairs, patch = varying("gemma2"), ragged(), Patch(2, hidden=True)
    engine = Engine(model)
    clean, patched = engine.record(pairs), engine.record(pairs, patch, ["latents", "hidden"])
    for index, pair in enumerate(pairs):
        with torch.no_grad():
            truth = reference.clean(model, pair.recipient)
            fed = torch.stack(reference.Patched(model, pairs, index, patch).latents)
            row, n = clean.isel(prompt=index).dropna("latent").dropna("token"), truth.n
            after = patched.isel(prompt=index).dropna("latent")
            made = model.projection(torch.tensor(after["hidden"].values))
        found = {
            "latents": (row["latents"], torch.stack(truth.latents)),
            "residuals": (row["residuals"].sel(depth=2), truth.streams[2][n:]),
            "prompt": (row["prompt_residuals"].sel(depth=1), truth.streams[1][:n]),
            "keys": (row["keys"].sel(layer=1, head=0), truth.cache[1][0][0, 0, n:]),
            "values": (row["prompt_values"].sel(layer=2, head=1), truth.cache[2][1][0, 1, :n]),
            "patched": (after["latents"], fed),
            "hidden": (np.delete(made.numpy(), 1, 0), np.delete(fed.numpy(), 1, 0)),
        }
        for name, (ours, theirs) in found.items():
            np.testing.assert_allclose(ours, theirs, atol=2e-3, err_msg=name)
    last = clean["residuals"].sel(depth=3, latent=1)
    direct = engine.lens(clean["hidden"].sel(latent=2), normed=True)
    np.testing.assert_allclose(engine.lens(last), direct, atol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_the_gradient_to_a_direction_predicts_a_small_push(family):
    engine, answers = Engine(varying(family)), [["1", "2"], ["3"], ["4 5", "6"]]
    push, step = torch.zeros(3, 32, requires_grad=True), 1e-3 * torch.randn(3, 32)
    patches = [Patch(2, None, hidden=True, write="add", direction=d) for d in (push, -step, step)]
    scores = engine.log_probs(PAIRS[:3], patches[0], answers)
    [slope] = torch.autograd.grad(scores[:, 0].sum(), push)
    below, above = engine.scores(PAIRS[:3], patches[1:], answers)
    assert scores.isnan().nonzero().tolist() == np.argwhere(np.isnan(above)).tolist() == [[1, 1]]
    np.testing.assert_allclose((slope * step).sum(1), (above - below)[:, 0] / 2, 0.05, 1e-5)


@pytest.mark.parametrize("closing_only", [False, True])
def test_many_candidates_are_scored_in_small_trees(monkeypatch, closing_only):
    model, rng, sizes = tiny("llama", digits=True), random.Random(0), []
    if closing_only:
        model = replace(model, format=replace(model.format, prefix=""))
    labels = ["counterfactual", "recipient", *(f"d{i}" for i in range(98))]
    answers = dict(zip(labels, map(str, rng.sample(range(10**4), 100)), strict=True))
    pair, feed = Pair(PAIRS[0].recipient, PAIRS[0].source, answers), scoring._feed_tree
    monkeypatch.setattr(
        scoring,
        "_feed_tree",
        lambda b, tree, *a: sizes.append(tree.ids.shape[1]) or feed(b, tree, *a),
    )
    assert_matches_reference(model, [pair], [CLEAN, Patch(segment="full", once=closing_only)])
    assert max(sizes) <= 129


@pytest.mark.parametrize("change", ["weights", "data", "adapter", "hook", "hook's state"])
def test_an_engine_follows_its_model(change):
    model, strength = copied("gpt2"), [1.0]
    adapted(model.lm)
    mlp = model.lm.transformer.h[0].mlp
    if change == "hook's state":
        mlp.register_forward_hook(lambda module, given, out: strength[0] * out)
    engine = Engine(model)
    before = engine.interchange(PAIRS, [Patch()])
    {
        "weights": lambda: model.lm.load_state_dict(
            {k: -v for k, v in model.lm.state_dict().items()}
        ),
        "data": lambda: mlp.c_proj.weight.data.mul_(2),
        "adapter": lambda: mlp.c_fc.enable_adapters(False),
        "hook": lambda: mlp.register_forward_hook(lambda module, given, out: 2 * out),
        "hook's state": lambda: strength.insert(0, 2.0),
    }[change]()
    after, fresh = engine.interchange(PAIRS, [Patch()]), interchange(model, PAIRS, [Patch()])
    assert (fresh["margin"] - before["margin"]).abs().max() > 0.01
    np.testing.assert_allclose(after[["margin", "logp_donor"]], fresh[["margin", "logp_donor"]])


@pytest.mark.parametrize(
    "failure",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB)"),
    ],
)
def test_running_out_of_memory_halves_the_batch_and_goes_on(failure, monkeypatch):
    model, roll, room = tiny("gpt2"), store.clean_rollouts, [2]
    expected = interchange(model, PAIRS, [Patch(), Patch(write="mean")])["margin"]

    def cramped(model, backbone, prompts):
        if len(prompts) > room[0]:
            raise failure
        return roll(model, backbone, prompts)

    monkeypatch.setattr(store, "clean_rollouts", cramped)
    found = interchange(model, PAIRS, [Patch(), Patch(write="mean")])["margin"]
    np.testing.assert_allclose(found, expected, atol=1e-3)
    room[0] = 0
    with pytest.raises(InputError, match="not enough memory for even one"):
        interchange(model, PAIRS, [Patch()])


def test_a_verdict_rolls_each_prompt_out_once_however_small_the_store():
    model = scit.load("tiny-latent-tail")
    engines = Engine(model), Engine(model, store_bytes=300_000)
    first, second = (scit.diagnose(engine, "balls", 24) for engine in engines)
    assert engines[1].store.computed == len(engines[0].store.kept) > 10 * len(engines[1].store.kept)
    np.testing.assert_allclose(first.rows["margin"], second.rows["margin"], atol=1e-3)


def test_a_full_shelf_overwrites_its_oldest_rollouts_and_returns_the_rest_whole():
    engine, prompts = Engine(tiny("llama")), [pair.recipient for pair in ragged()]
    cleans = engine.store.fetch(prompts)
    shelf = store.Shelf(2 * max(clean.size for clean in cleans.values()))
    for prompt in prompts * 2:
        shelf.put(cleans[prompt])
        assert prompt in shelf.places and len(shelf.places) < 4
        for kept in shelf.places:
            assert torch.equal(shelf.get(kept).cache, cleans[kept].cache)
            assert torch.equal(shelf.get(kept).latents, cleans[kept].latents)


def test_products_fall_back_where_the_private_operators_fail(monkeypatch):
    x, weight = torch.randn(64, 512), torch.randn(512, 512)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda *args: 1 / len(*args))
    monkeypatch.setattr(kernels, "onednn_works", cache(kernels.onednn_works.__wrapped__))
    for product in (kernels.PackedLinear(weight)(x), kernels.linear(x, weight)):
        assert torch.equal(product, torch.nn.functional.linear(x, weight))


def test_keys_and_rows_lead_back_to_their_patches():
    model, rng = tiny("gpt2"), random.Random(5)
    patches = [random_patch(rng, model) for _ in range(40)]
    patches = [patch for patch in patches if "direction" not in patch.key]
    rows = interchange(model, PAIRS[:1], patches).to_dict("records")
    assert [*map(from_row, rows)] == [from_key(patch.key) for patch in patches] == patches
    old = [Patch(), Patch(4), Patch(back=1, window=2, layers=[0, 2]), Patch(sites=[(1, 1)])]
    rows = interchange(model, PAIRS[:1], old).drop(columns="key").to_dict("records")
    assert [*map(from_row, rows)] == old


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda e: e.interchange(PAIRS, [[Patch(), CLEAN]]), "flat list of Patch"),
        (lambda e: e.decode([PAIRS], [Patch()]), "flat list of Pair"),
        (lambda e: e.gradients(PAIRS, Patch(once=True)), "cannot honour a patch's once"),
        (lambda e: e.gradients(PAIRS, Patch() + Patch(2)), "a single Patch"),
        (lambda e: next(e.entries(PAIRS, Patch(component="residual", layers=1))), "residual"),
        (lambda e: e.answer([PAIRS[0].recipient], Patch()), "no source 'oracle'"),
        (lambda e: e.scores([Case("Alice")], [CLEAN], ["7"]), "one list of answers"),
        (lambda e: e.record(PAIRS, what=["cache"]), "no array 'cache'"),
        (lambda e: e.replies([], [CLEAN]), "nothing to run"),
    ],
)
def test_a_call_that_cannot_be_honoured_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(Engine(tiny("gpt2")))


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
    expected = [reference.greedy(model, pairs, i, patch) for patch in patches for i in range(3)]
    assert list(Engine(model).decode(pairs, patches)["text"]) == expected


def test_replies_that_follow_the_tree_and_replies_that_leave_it_match_the_reference():
    model = scit.load("tiny-latent-tail")
    pairs = make_pairs("balls", 6, model=model)
    patches = [CLEAN, Patch(), Patch(write="noise"), Patch(segment="full", write="zero", back=-1)]
    rows = Engine(model).interchange(pairs, patches, decode=True)
    assert {"recipient", "counterfactual", "other"} <= set(rows["decoded"])
    expected = [reference.greedy(model, pairs, i, patch) for patch in patches for i in range(6)]
    assert list(rows["text"]) == list(Engine(model).replies(pairs, patches)["text"]) == expected
    np.testing.assert_allclose(
        logp(rows, pairs), logp(interchange(model, pairs, patches), pairs), atol=1e-3
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_as_close_to_float32_as_the_models_own_forward(family):
    model, patches = tiny(family), [CLEAN, Patch(), Patch(segment="prompt")]
    lm = copy.deepcopy(model.lm)
    for parameter in lm.parameters():
        parameter.data = parameter.data.bfloat16()
    low, high = (
        logp(interchange(m, PAIRS, patches), PAIRS) for m in (replace(model, lm=lm), model)
    )
    own = reference.scores(replace(model, lm=lm), PAIRS, patches[:1]).numpy()
    assert 0 < np.abs(low - high)[0].mean() < 2 * np.abs(own - high)[0].mean()
    rows = interchange(replace(model, lm=lm), PAIRS, patches)
    second, first = np.sort(low)[..., -2:].reshape(-1, 2).T
    assert list(rows["near_tie"]) == list(first - second <= 0.125)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_self_patch_changes_nothing(family):
    model, rng = tiny(family), random.Random(0)
    patches = [random_patch(rng, model) for _ in range(20)]
    parts = [part for patch in patches for part in patch.parts if part.resume]
    own = [replace(part, source="recipient") for part in parts if part.write == "source"]
    own += [sum(own[:4]), sum(own[4:8])]
    scores = logp(interchange(model, PAIRS, [CLEAN, *own]), PAIRS)
    assert np.abs(scores - scores[0]).max() < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_the_full_cache_and_h_give_the_sources_rollout(family):
    model = tiny(family)
    patches = [Patch(step, "full", hidden=step <= 4) for step in range(1, 6)]
    swapped = [Pair(pair.source, pair.recipient, pair.candidates) for pair in PAIRS]
    theirs = logp(interchange(model, swapped, [CLEAN]), PAIRS)
    assert np.abs(logp(interchange(model, PAIRS, patches), PAIRS) - theirs).max() < 1e-3


def test_prompts_that_are_read_in_several_parts_get_their_own_rollouts():
    model, prompts = tiny("gpt2"), [f"{n} " + "Alice has balls . " * (n % 60) for n in range(100)]
    prompts = [f"{lead} {prompt}" for lead in range(7) for prompt in prompts]
    together, alone = Engine(model).states(prompts), Engine(model).states(prompts[::97])
    assert together.prompt_lengths.sum() > 2**21 // model.width
    torch.testing.assert_close(together.latents[::97], alone.latents, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_batch_size_order_padding_and_eviction_change_nothing(family):
    model, rng, pairs = tiny(family, digits=True), random.Random(2), ragged()
    patches = [random_patch(rng, model, False, ["count"]) for _ in range(10)]
    patches += [Patch(segment="full", write="mean", hidden=True)]
    together = logp(interchange(model, pairs, patches), pairs)
    alone = Engine(model, batch_size=1, store_bytes=0, disk_bytes=0, memory=10**6)
    apart = logp(alone.interchange(pairs[::-1], patches[::-1]), pairs)
    np.testing.assert_allclose(apart[::-1, ::-1], together, atol=1e-3, rtol=0)
    assert not alone.store.kept and alone.store.rebuilt
    assert alone.store.computed == len(alone.store.marks)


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
    model = copied("llama")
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
    model = copied("gpt2")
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
        (Patch(latents=4), "Latent 4 has no entry"),
        (Patch(segment="prompt", tokens=7), "7 tokens has no token 7"),
        (Patch(2, resume=False) + Patch(3), "after the sum has closed"),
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


def test_the_manual_page_on_patches_runs(capsys):
    page, names = Path(__file__).parents[1] / "docs" / "patches.md", {}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        exec(block, names)
    assert names["inside"]["residuals"].dims == ("prompt", "latent", "depth", "width")
    assert names["rows"]["label"].nunique() == 2 and "decoded_win" in capsys.readouterr().out


def long_and_uneven(steps=40):
    return replace(tiny("llama"), projection=Written(), steps=steps, stop=OnToken(range(9)))


def assert_own_rollouts(engine, prompts):
    with torch.no_grad():
        truths = [reference.clean(engine.model, prompt) for prompt in prompts]
    for truth, clean in zip(truths, engine.store.fetch(prompts).values(), strict=True):
        torch.testing.assert_close(
            clean.latents[:-1], torch.stack(truth.latents), atol=2e-3, rtol=0
        )
        torch.testing.assert_close(clean.cache[2], truth.cache[2][0][0], atol=5e-3, rtol=0)


def test_a_new_prompt_takes_a_stopped_rows_place_and_reads_only_what_is_new(monkeypatch):
    engine = Engine(varying("llama", 24), batch_size=4)
    prompts = [f"{'Alice has balls . ' * 5}She has {count} ." for count in range(16)]
    engine.stops(prompts[:1])
    sizes = passes_during(monkeypatch, lambda: engine.stops(prompts))
    stops = engine.stops(prompts)[1:]
    assert len(sizes) <= (stops.sum() + len(stops)) / 4 + stops.max()
    assert sum(sizes) <= stops.sum() + 3 * len(stops) + 25  # one whole prompt starts the batch
    assert_own_rollouts(engine, prompts[::5])


def test_a_timeless_step_serves_rows_at_different_steps():
    engine = Engine(long_and_uneven(), batch_size=3)
    prompts = [pair.recipient for pair in PAIRS]
    assert len(set(engine.stops(prompts))) > 3
    assert_own_rollouts(engine, prompts)


def test_rollouts_that_outgrow_the_tape_are_set_aside_and_go_on():
    model = replace(tiny("llama"), steps=200, stop=PerProblem(lambda q: 70 + len(q)))
    model = replace(model, projection=Pause(32))
    engine, prompts = Engine(model), [f"Alice has {count} ." for count in (1, 10, 20)]
    engine.store.budget.tape_bytes = 3 * 72 * requests.entry_bytes(model)
    engine.stops(prompts)
    assert engine.batch_sizes["rollouts"] == [2]  # it began with three rows
    assert_own_rollouts(engine, prompts)


def test_expected_prompts_fill_idle_rows_and_change_no_rollout(monkeypatch):
    prompts = [pair.recipient for pair in PAIRS]

    def in_rounds(engine, expecting):
        for place, prompt in enumerate(prompts):
            engine.expect(prompts[place + 1 :] if expecting else [])
            engine.stops([prompt])

    plain, told = Engine(long_and_uneven()), Engine(long_and_uneven())
    alone = passes_during(monkeypatch, lambda: in_rounds(plain, False))
    ahead = passes_during(monkeypatch, lambda: in_rounds(told, True))
    assert len(ahead) <= told.stops(prompts).max() + 4 < len(alone)
    assert told.store.computed == len(prompts) and told.store.running is None
    assert_own_rollouts(told, prompts)


def test_screening_ahead_keeps_the_same_pairs_in_fewer_passes(monkeypatch):
    def solves(sample, cases, side="recipient"):
        texts = [case.get(side).text for case in cases]
        if texts:
            sample.engine.stops(texts)
        return [sum(text.encode()) % 3 > 0 for text in texts]

    def search(runs):
        runs.append(solved_pairs(Engine(long_and_uneven(20)), "balls", 12))

    monkeypatch.setattr(Sample, "solves", solves)
    runs = []
    ahead = passes_during(monkeypatch, lambda: search(runs))
    monkeypatch.setattr(Engine, "expect", lambda self, prompts: None)
    in_rounds = passes_during(monkeypatch, lambda: search(runs))
    assert runs[0].pairs == runs[1].pairs and len(runs[0].pairs) == 12
    assert len(ahead) < len(in_rounds)


def test_the_controls_of_a_few_pairs_from_a_list_need_no_rollouts_of_their_own():
    made = scit.make_pairs("balls", 200)
    listed = [scit.Pair(pair.recipient, pair.source, pair.candidates) for pair in made]
    engine = Engine(tiny("llama"))
    run = start_pairs(sample_of(engine, listed, 32), solved=False)
    run.draw.grow(32)
    engine.interchange(run.pairs, [Patch()])
    rolled_out = engine.store.computed
    engine.interchange(
        run.pairs, [Patch(None, "prompt", source=s) for s in ("random", "corruption")]
    )
    assert engine.store.computed == rolled_out
    for pair in run.pairs:
        own = pair.candidates["recipient"], pair.candidates["counterfactual"]
        assert pair.get("random").answer not in own and pair.get("corruption").answer not in own


def test_played_patches_share_their_passes(monkeypatch):
    engine = Engine(varying("llama", 24))
    patches = [Patch(1, None, hidden=True, write="noise", seed=seed) for seed in range(5)]
    engine.interchange(PAIRS, [Patch()])
    sizes = passes_during(monkeypatch, lambda: engine.interchange(PAIRS, patches))
    assert len(sizes) == engine.stops(PAIRS).max() + 1 and sizes[0] == 5 * len(PAIRS)


def test_a_mark_pauses_each_case_at_its_own_steps():
    model, engine = stopping_on_a_token(), Engine(stopping_on_a_token())
    long = [p for p in PAIRS if min(engine.stops([p.recipient, p.source])) >= 3][:2]
    spans = [((1, 3), (2, 4)), ((3, 4), (1, 2))]
    cases = [
        Case(
            Source(p.recipient, "1", marks={"v": own}),
            oracle=Source(p.source, "1", marks={"v": other}),
        )
        for p, (own, other) in zip(long, spans, strict=True)
    ]
    h = Patch(segment=None, hidden=True, align="start")
    by_hand = [
        replace(h, step=1, shift=1) + replace(h, step=2, shift=1, restop=True),
        replace(h, step=3, shift=-2, restop=True),
        CLEAN,
    ]
    marked = [replace(h, mark="v", align="mark", restop=True)]
    unmarked = Case(long[0].recipient, oracle=long[0].source)
    answers = [list(pair.candidates.values()) for pair in (*long, long[0])]
    found = engine.scores([*cases, unmarked], marked, answers, past_stop="skip")[0]
    for ours, pair, patch in zip(found, [*long, long[0]], by_hand, strict=True):
        np.testing.assert_allclose(ours, reference.scores(model, [pair], [patch])[0, 0], atol=2e-3)
    with pytest.raises(NotApplicable, match="Pair 1: The recipient has no mark 'v'"):
        engine.replies([cases[0], unmarked], marked)


def test_the_operations_of_a_patch_do_not_grow_with_pairs_of_unequal_length():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.count += not operation.is_view
            return operation(*args, **(kwargs or {}))

    def operations(count):
        engine, answers = Engine(tiny("llama")), [["5", "7"]] * count
        cases = [Case("Alice " * (1 + i), oracle="She " * (1 + i * 7 % 40)) for i in range(count)]
        engine.scores(cases, [Patch()], answers)
        with Counting() as counting:
            engine.scores(cases, [Patch()], answers)
        return counting.count

    assert operations(64) <= 1.3 * operations(16)


def test_steps_that_do_not_fit_the_context_are_named_as_the_cause():
    with pytest.raises(InputError, match=r"1,024 steps .* context of 256.* at most 2\d\d steps"):
        Engine(replace(tiny("gpt2"), steps=1024)).answer(["Alice has"])
