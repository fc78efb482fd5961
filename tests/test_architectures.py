"""Every causal architecture in transformers is run exactly, or refused from its configuration."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import scit
from scit import InputError, Patch
from scit.basics import NotApplicable
from scit.engine import Case, Engine
from scit.models.architectures import check_architecture, miniature, quiet_transformers
from scit.models.checking import rehearse
from scit.models.kernels import Route
from scit.models.scratch import word_tokenizer

TOKENIZER = word_tokenizer(["The answer is:"], 99)
CLEAN, ANSWERS = Patch(segment=None), ["5", "7 8"]
PROMPTS = [" ".join(map(str, np.random.default_rng(n).integers(3, 99, n))) for n in (9, 13)]
MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
OPTIONS = {
    "phimoe": {"sliding_window": 4096},
    "gemma3_text": MIXED,
    "gemma4_text": MIXED | {"num_kv_shared_layers": 2},
    "gemma4_unified_text": MIXED
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"use_bidirectional_attention": "vision"},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1},
    "hrm_text": {"num_hidden_layers": 1, "L_cycles": 1, "prefix_lm": False},
}
MUST_RUN = {*OPTIONS, "ctrl", "gpt_bigcode", "hunyuan_v1_dense", "opt", "gpt2", "llama", "mixtral"}
OPTIONS |= {  # these cannot be built from their defaults
    **dict.fromkeys(["hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"], {"head_dim": 64}),
    "nemotron": {"num_key_value_heads": 8},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "xmod": {"default_language": "en_XX"},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "kolibri1_1": {"num_hidden_layers": 5},
}


def text_config(name):
    """The architecture at its default sizes, in two layers if it allows that."""
    with quiet_transformers():
        try:
            config = CONFIG_MAPPING[name](**{"num_hidden_layers": 2} | OPTIONS.get(name, {}))
        except Exception:
            config = CONFIG_MAPPING[name]()
    return getattr(config, "text_config", None) or config


def wrapped(lm, steps):
    return scit.wrap(lm, TOKENIZER, steps=steps, closing=[TOKENIZER.token_to_id("<close>")], end=2)


@torch.no_grad()
def own_scores(model, prompt):
    """The answers' scores by whole forwards, with no cache. A latent counts as padding."""
    lm, base, ids = model.lm, model.lm.base_model, list(model.prompt_ids(prompt))

    def embed(ids):
        return lm.get_input_embeddings()(torch.tensor([ids]))

    def inputs(x, ids):
        if not getattr(lm.config, "hidden_size_per_layer_input", 0):
            return {"inputs_embeds": x.clone(), "use_cache": False}
        rows = base.get_per_layer_inputs(torch.tensor([ids]), None)
        return {"inputs_embeds": x, "use_cache": False, "per_layer_inputs": rows}

    x, scores = embed(ids), []
    for _ in range(model.steps):
        x = torch.cat([x, base(**inputs(x, ids))[0][:, -1:]], 1)
        ids.append(getattr(lm.config, "pad_token_id", None) or 0)
    for answer in map(model.answer_ids, ANSWERS):
        more = [*model.lead_ids(), *answer[:-1]]
        logits = lm(**inputs(torch.cat([x, embed(more)], 1), ids + more)).logits[0, -len(answer) :]
        scores.append(logits.float().log_softmax(-1)[range(len(answer)), answer].sum().item())
    return scores


@torch.no_grad()
def assert_lens_and_moved_keys_are_right(backbone):
    keys, streams = [], []

    def alone(layer, q, k, v, rule):
        keys.append(k[0])
        return v.repeat_interleave(q.shape[2] // v.shape[2], 2).flatten(2)

    route = Route(alone, tap=lambda layer, x: streams.append(x) or x)
    hidden = backbone.run(backbone.embed(torch.tensor([[17, 17]])), torch.tensor([3, 53]), route)
    torch.testing.assert_close(backbone.leave(streams[-1]), hidden)
    for layer, (here, there) in enumerate(keys if backbone.turns else ()):
        try:
            assert (backbone.move(layer, here, 50) - there).norm() < 1e-3 * there.norm()
        except NotApplicable:
            assert backbone.lm.config.model_type.startswith(("hunyuan", "gptj", "codegen"))


@pytest.mark.parametrize("name", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_an_architecture_is_right_or_refused_without_its_weights(name):
    try:
        config = text_config(name)
    except Exception:
        pytest.skip("transformers has no default configuration for it")
    try:
        check_architecture(config)
        rehearse(config)
    except InputError:
        assert name not in MUST_RUN
        return
    model = wrapped(miniature(config), steps=1)
    engine, cases = Engine(model), [Case(*PROMPTS[:1], oracle=PROMPTS[1])]
    cases.append(Case(PROMPTS[1], oracle=PROMPTS[0]))
    patches = [CLEAN, Patch(back=-1, component="v", layers=(model.layers - 1,))]
    together = engine.scores(cases, patches, [ANSWERS] * 2)
    np.testing.assert_allclose(together[0], [own_scores(model, p) for p in PROMPTS], atol=2e-3)
    alone = engine.scores(cases, patches[1:], [ANSWERS] * 2)
    np.testing.assert_allclose(together[1:], alone, atol=2e-3)
    assert_lens_and_moved_keys_are_right(engine.backbone)


@pytest.mark.parametrize("dtype, query", [(torch.bfloat16, 66.0), (torch.float16, 900.0)])
@pytest.mark.parametrize("steps", [0, 2])
@torch.no_grad()
def test_large_keys_score_as_well_in_sixteen_bits_as_in_the_models_own_forward(steps, dtype, query):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"num_hidden_layers": 2, "intermediate_size": 64, "vocab_size": 128}
    config = AutoConfig.for_model("qwen2", initializer_range=0.08, rope_theta=1e6, **sizes)
    exact = AutoModelForCausalLM.from_config(config).eval()
    layer, slowest = exact.model.layers[0].self_attn, [*range(60, 64), *range(124, 128)]
    layer.k_proj.bias[slowest], layer.k_proj.weight[slowest] = 170.0, 0  # as Qwen2.5 has
    layer.q_proj.bias.view(2, -1)[:, slowest] = query
    rounded = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype)
    rounded.load_state_dict(exact.state_dict())
    exact.load_state_dict(rounded.state_dict())
    prompts = [f"{first} {PROMPTS[1]}" for first in range(3, 19)]
    truth, own = (
        np.array([own_scores(model, prompt) for prompt in prompts])
        for model in (wrapped(exact.double(), steps), wrapped(rounded, steps))
    )
    ours = Engine(wrapped(rounded, steps)).scores(prompts, [CLEAN], [ANSWERS] * 16)[0]
    assert np.abs(ours - truth).mean() < 2 * np.abs(own - truth).mean()


def test_an_engine_notices_two_swapped_heads():
    model = scit.load("tiny-latent-tail", dtype="bfloat16")
    pairs, engine = scit.make_pairs("balls", 4, model=model), Engine(model)
    before = engine.interchange(pairs, [CLEAN])["logp_recipient"]
    values = model.lm.transformer.h[0].attn.c_attn.weight.data[:, 128:160]
    values.copy_(values.roll(16, 1))
    used, new = (e.interchange(pairs, [CLEAN])["logp_recipient"] for e in (engine, Engine(model)))
    assert used.equals(new) and (new - before).abs().max() > 0.5
    assert model.describe()["checkpoint_hash"].startswith("changed-")


def test_rounded_float32_products_do_not_fail_the_check():
    model = scit.load("tiny-latent-tail")
    torch.set_float32_matmul_precision("medium")
    try:
        Engine(replace(model, lm=miniature(text_config("llama")), projection=torch.nn.Identity()))
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
