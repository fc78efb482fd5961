"""Looped models, against their own classes, upstream's code, and unrolled copies."""

import copy
import json
import random
import re
import zlib
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from test_engine import CLEAN, PAIRS, logp, random_patch, tiny
from tiny_checkpoints import byte_tokenizer
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

import scit
from scit import InputError, Patch, interchange
from scit.cli import main
from scit.engine import Engine, scoring
from scit.models.architectures import runnable_type
from scit.training.loopers import LOOPERS, check_looper

UPSTREAM = json.loads((Path(__file__).parent / "fixtures" / "looped-upstream.json").read_text())
LOOPED = {
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1}
    | {"n_recurrent_loops": 3, "sliding_window": 9, "num_key_value_heads": 2, "head_dim": 8}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
    | {"ngpt_alpha_init": 0.5},
    "hrm_text": {"num_hidden_layers": 1, "H_cycles": 3, "L_cycles": 2, "head_dim": 8},
    "ouro": {"num_hidden_layers": 2, "total_ut_steps": 3},
    "huginn_raven": {"n_layers": 3, "n_layers_in_prelude": 1, "n_layers_in_coda": 1}
    | {"mean_recurrence": 3},
}


@cache
def looped(name):
    """A random model with three loops and no latent steps, whose prefix is fed."""
    if runnable_type(name) not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    plain = tiny("llama")
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
    sizes |= {"vocab_size": plain.lm.config.vocab_size, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(runnable_type(name), **sizes, **LOOPED[name])
    lm = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in lm.parameters():
        weight += 0.1 * torch.randn_like(weight)
    return replace(plain, lm=lm, steps=0, format=replace(plain.format, feed_prefix=True))


def own_logits(model, prompt, after, hook=None):
    """One whole forward. `hook(loop, stream, x)` may write to what each loop is handed."""
    lm, ids, entered = model.lm, model.prompt_ids(prompt), []
    first_blocks = {"dory": "layers.1", "hrm_text": "L_module.layers.0", "scit_ouro": "layers.0"}
    first = first_blocks.get(lm.config.model_type, "core_block.0")
    each = getattr(lm.config, "L_cycles", 1)

    def enter(block, given):
        entered.append(block)
        if (len(entered) - 1) % each == 0:
            return hook(1 + (len(entered) - 1) // each, 0, given[0].clone()), *given[1:]

    def leave_high(stack, given, out):
        return hook(1 + len(entered) // each, 1, out.clone())

    given = {"input_ids": torch.tensor([[*ids, *after]]), "use_cache": False}
    with ExitStack() as hooks:
        if hook:
            hooks.enter_context(lm.base_model.get_submodule(first).register_forward_pre_hook(enter))
        if each > 1:
            given["token_type_ids"] = torch.tensor([[1] * len(ids) + [0] * len(after)])
            if hook:
                hooks.enter_context(lm.model.H_module.register_forward_hook(leave_high))
        return lm(**given).logits[0]


def own_scores(model, pair, hook=None):
    scores = []
    for ids in map(model.answer_ids, pair.candidates.values()):
        logits = own_logits(model, pair.recipient, [*model.lead_ids(), *ids[:-1]], hook)
        scores.append(logits[-len(ids) :].log_softmax(-1)[range(len(ids)), ids].sum())
    return scores


@pytest.mark.parametrize("name", LOOPED)
def test_scores_are_the_models_own_at_any_loop_count(name):
    for model in (looped(name), looped(name).with_loops(1), looped(name).with_loops(4)):
        uneven = [PAIRS[0], replace(PAIRS[1], recipient=f"Alice has balls . {PAIRS[1].recipient}")]
        ours = logp(interchange(model, uneven, [CLEAN]), uneven)[0]
        np.testing.assert_allclose(ours, [own_scores(model, pair) for pair in uneven], atol=2e-3)
    assert (model.loops, looped(name).loops) == (4, 3)


def taking(model, pair, loops, positions, streams=(0, 1)):
    """A hook that takes the source's vectors at these positions, as these loops begin."""
    seen = {}

    def write(loop, stream, x):
        if loop in loops and stream in streams:
            x[:, positions] = seen[loop, stream][:, positions]
        return x

    own_logits(model, pair.source, model.lead_ids(), lambda *key: seen.setdefault(key[:2], key[2]))
    return write


@pytest.mark.parametrize("name", LOOPED)
def test_the_stream_between_loops_is_what_a_hook_on_the_whole_forward_replaces(name, monkeypatch):
    model, pair = looped(name), PAIRS[0]
    length = len(model.prompt_ids(pair.recipient))
    forced = slice(length, length + len(model.lead_ids()))
    field = list(model.token_span(pair.recipient, pair.get("recipient").fields["facts"]))
    hooks = {
        CLEAN: None,
        Patch(segment=None, hidden=True, loops=2): taking(model, pair, [2], forced),
        Patch(segment=None, hidden=True, loops=(2, 3)): taking(model, pair, [2, 3], forced),
        Patch(None, "prompt", "residual", field="facts", loops=2): (
            taking(model, pair, [2], field, streams=[0])
        ),
    }
    theirs = np.array([own_scores(model, pair, hook) for hook in hooks.values()])
    assert np.abs(theirs[1:] - theirs[0]).max(1).min() > 0.005
    np.testing.assert_allclose(
        logp(interchange(model, [pair], hooks), [pair])[:, 0], theirs, atol=1e-3
    )
    monkeypatch.setattr(scoring, "TREE_TOKENS", 1)  # the forced tokens now come in two passes
    answers = [[*pair.candidates.values()] * 2]
    np.testing.assert_allclose(
        Engine(model).scores([pair], hooks, answers)[:, 0, :4], theirs, atol=1e-3
    )


@pytest.mark.parametrize("name", ["hrm_text", "ouro"])  # the others add their input again
def test_h_and_the_prompt_from_the_second_loop_on_give_the_sources_reply(name):
    model = looped(name)
    whole = Patch(segment="prompt", loops=(2, 3)) + Patch(segment=None, hidden=True, loops=2)
    first_token = replace(model.format, max_tokens=1)
    engine = Engine(replace(model, format=first_token))
    assert engine.answer(PAIRS, whole) == engine.answer([pair.source for pair in PAIRS])
    assert engine.answer(PAIRS, whole) != engine.answer(PAIRS)


def listed_twice(steps):
    """A Llama that takes its blocks as 0 1 2 1 2, and a copy with five blocks of its own."""
    plain = replace(tiny("llama"), steps=steps)
    lm = copy.deepcopy(plain.lm)
    lm.model.layers.extend(lm.model.layers[1:])
    lm.config.num_hidden_layers = 5
    untied = copy.deepcopy(lm)
    for place in (3, 4):
        untied.model.layers[place] = copy.deepcopy(untied.model.layers[place])
    return replace(plain, lm=lm), replace(plain, lm=untied)


def test_random_patches_equal_those_of_an_unrolled_untied_copy():
    (model, untied), rng = listed_twice(steps=4), random.Random(0)
    assert (model.layers, model.loops, untied.layers, untied.loops) == (3, 2, 5, 1)
    layers_of = {None: {0: [0], 1: [1, 3], 2: [2, 4]}, 1: {1: [1], 2: [2]}, 2: {1: [3], 2: [4]}}
    ours, theirs = [], []
    while len(ours) < 24:
        patch, loop = random_patch(rng, model), rng.choice([None, 1, 2])
        if any(part.write == "add" or part.sites for part in patch.parts):
            continue
        own_parts, other_parts = [], []
        for part in patch.parts:
            known = layers_of[None if part.hidden else loop]
            blocks = [block for block in part.layers or range(3) if block in known] or [1]
            chosen = {"layers": blocks, "loops": None if part.hidden else loop}
            unrolled = {"layers": [layer for block in blocks for layer in known[block]]}
            own_parts.append(replace(part, **chosen) if part.segment else part)
            other_parts.append(replace(part, **unrolled) if part.segment else part)
        ours.append(sum(own_parts))
        theirs.append(sum(other_parts))
    expected = logp(interchange(untied, PAIRS[:2], theirs), PAIRS)
    np.testing.assert_allclose(
        logp(interchange(model, PAIRS[:2], ours), PAIRS), expected, atol=1e-3
    )
    assert np.ptp(expected, axis=0).min() > 0.05


class Again(torch.nn.Module):
    """A user's own loop around one block, which keeps its count under any `name`."""

    def __init__(self, block, name):
        super().__init__()
        self.block, self.name = block, name
        setattr(self, name, 2)

    def forward(self, given, **rest):
        x = given
        for _ in range(getattr(self, self.name)):
            x = self.block(x + given, **rest)
        return x


def wrapped_block(name):
    lm = copy.deepcopy(tiny("llama").lm)
    lm.model.layers[1] = Again(lm.model.layers[1], name)
    return replace(tiny("llama"), lm=lm, steps=0)


def test_a_loop_of_ones_own_is_found_and_can_be_lengthened():
    for model in (wrapped_block("n_loops").with_loops(3), listed_twice(0)[0].with_loops(3)):
        patches = [CLEAN, *(Patch(segment="prompt", loops=loop) for loop in (2, 3))]
        ours = logp(interchange(model, PAIRS[:1], patches), PAIRS[:1])[:, 0]
        with torch.no_grad():
            np.testing.assert_allclose(ours[0], own_scores(model, PAIRS[0]), atol=1e-3)
        assert (model.layers, model.loops) == (3, 3) and len(np.unique(ours[:, 0].round(3))) == 3


def test_a_loops_entries_are_those_of_dorys_own_cache():
    model, pair = looped("dory"), PAIRS[0]
    own, other = (
        model.lm(torch.tensor([model.prompt_ids(text)]), use_cache=True).cache
        for text in (pair.recipient, pair.source)
    )
    own.layers[3] = other.layers[3]  # Dory keeps its second loop after its three blocks
    ids = model.answer_ids("5")
    logits = model.lm(torch.tensor([[*model.lead_ids(), ids[0]]]), cache=own).logits[0, -2:]
    patches = [Patch(segment="prompt", loops=loop) for loop in (1, 2, 3)]
    errors = Engine(model).scores([pair], patches, [["5"]]).ravel()
    errors = np.abs(errors - logits.log_softmax(-1)[range(2), ids].sum().item())
    assert errors[1] < 1e-4 and errors[[0, 2]].min() > 1e-3


def test_mean_noise_and_batch_size_between_loops():
    model = looped("ouro")
    patches = [Patch(segment=None, hidden=True, loops=3, write=how) for how in ("mean", "noise")]
    patches += [Patch(segment=None, hidden=True, loops=3, source="recipient"), CLEAN]
    whole, singly = (logp(interchange(model, PAIRS, patches, size), PAIRS) for size in (6, 1))
    np.testing.assert_allclose(whole, singly, atol=1e-3)
    np.testing.assert_allclose(whole[2], whole[3], atol=1e-3)
    assert np.abs(whole[:2] - whole[3]).max((1, 2)).min() > 0.05


def test_a_recording_holds_h_as_it_was_patched():
    model, seen = looped("ouro"), {}
    own_logits(model, PAIRS[0].source, model.lead_ids(), lambda *at: seen.setdefault(at[0], at[2]))
    patch = Patch(segment=None, hidden=True, loops=2)
    carried = scit.record(model, PAIRS[:1], patch, what=["carried"])["carried"][0]
    np.testing.assert_allclose(carried.sel(loop=2), seen[2][0, -1], atol=1e-4)
    assert np.abs(carried.sel(loop=3).values - seen[3][0, -1].numpy()).max() > 0.01


def write_release(folder, name, **changes):
    """A folder as upstream saves one, with the weights that its logits were computed from."""
    tensors = {}
    for key, shape in UPSTREAM[name]["shapes"].items():
        drawn = 0.2 * np.random.default_rng(zlib.crc32(key.encode())).standard_normal(shape)
        tensors[key] = torch.tensor(drawn + ("norm" in key or "ln_f" in key), dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors")
    remote = {"auto_map": {"AutoModelForCausalLM": "absent.Class"}}
    (folder / "config.json").write_text(json.dumps(UPSTREAM[name]["config"] | remote | changes))
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", UPSTREAM)
def test_a_checkpoint_gives_the_logits_of_upstreams_code(name, tmp_path):
    """Ouro's `modeling_ouro.py` and Huginn's `raven_modeling_minimal.py`, on transformers 4.54."""
    model, ids = scit.load(write_release(tmp_path, name), device="cpu"), [5, 17, 3, 42, 9, 9, 30]
    logits = model.lm(torch.tensor([ids])).logits[0, -2:]
    np.testing.assert_allclose(logits, UPSTREAM[name]["logits"], atol=2e-4)
    longer = scit.load(tmp_path, loops=5).describe()
    assert (model.loops, longer["loops"], longer["trained_loops"]) == (3, 5, 3)
    assert longer["checkpoint_hash"] == model.describe()["checkpoint_hash"]
    reseeded = scit.load(tmp_path, noise_seed=1, device="cpu").lm(torch.tensor([ids])).logits
    assert torch.equal(reseeded[0, -2:], logits) == (name == "ouro")


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"early_exit_threshold": 0.5}, "ouro model leaves its loop early"),
        ({"total_ut_steps": 0}, "loops is 0"),
        ({"model_type": "dory", "recurrent_kv_cache_mode": "last_loop"}, "shares one cache"),
        ({"model_type": "inkling2_loop_text"}, "loops over blocks"),
    ],
)
def test_what_cannot_be_patched_is_refused_by_name_without_weights(changes, message, tmp_path):
    config = {"model_type": "ouro"} | changes
    if runnable_type(config["model_type"]) not in CONFIG_MAPPING:
        pytest.skip("this transformers lacks the architecture")
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InputError, match=message):
        scit.load(tmp_path)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: scit.load("tiny-loop", loops=0), "from 1 to 256"),
        (lambda: scit.load("tiny-chain", loops=2), "does not loop"),
        (lambda: wrapped_block("count").with_loops(3), "fixed in its code"),
        (lambda: Patch(segment="prompt", loops=0), "count from 1"),
        (lambda: interchange(looped("ouro"), PAIRS, [Patch(1, "prompt", loops=4)]), "1 to 3"),
        (
            lambda: interchange(listed_twice(0)[0], PAIRS, [Patch(1, "prompt", layers=0, loops=1)]),
            "Layer 0 is in none",
        ),
    ],
)
def test_a_count_or_a_loop_that_does_not_fit_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("kind", LOOPERS)
def test_usage_routes_and_trace_recover_a_wired_looper(kind, seed):
    claims = check_looper(kind, seed)
    assert set(claims["outcome"]) == {"found"}, claims.query("outcome != 'found'")


def test_the_bundled_model_is_explained_in_loops(tmp_path, capsys):
    assert main(["explain", "--model", "tiny-loop", "--n", "48", "--out", str(tmp_path)]) == 0
    told = scit.read_result(tmp_path)
    assert (told.usage.needs, told.routes.handed_over["start"]) == ("recurrence", 2)
    assert told.trace.headline == "v1 is held in h2; v2 in h3; v3 in h4"
    assert told.verdict is None and "no latent cache" in told.reasons["verdict"]
    said = [capsys.readouterr().out, (tmp_path / "explain.tex").read_text()]
    for part in told.parts().values():
        said += [part.headline, *(sentence.text for sentence in part.summary().findings())]
    words = " ".join(" ".join(said).split()).replace(told.reasons["verdict"], "")
    assert not re.findall(r".{0,30}(?:latent|fed.back|entr[yi]).{0,30}", words)


def test_the_command_line_sets_the_loops(tmp_path, capsys):
    for loops, accuracy in ((3, 0), (4, 1)):
        out = tmp_path / str(loops)
        words = f"usage --model tiny-loop --loops {loops} --n 16 --quick --out".split()
        assert main([*words, str(out)]) == 0
        used = scit.read_result(out)
        assert (used.about["model"]["loops"], used.table["rate"][0]) == (loops, accuracy)
    assert "--loops 4" in capsys.readouterr().out
    assert main(["explain", "--model", "tiny-chain", "--loops", "2"]) != 0
    assert "does not loop" in capsys.readouterr().err
