"""Wrapping a model in memory gives what loading its file gives."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from standins import write_state
from tiny_checkpoints import (
    BOS,
    END,
    FAMILIES,
    QUESTION,
    VOCABULARY,
    byte_tokenizer,
    tiny_config,
    trained,
    write_base,
)
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from scit import make_pairs
from scit.basics import InputError
from scit.checkpoints import load
from scit.checkpoints.wrapping import wrap
from scit.engine import decode, interchange
from scit.engine.scoring import Sampling
from scit.pairs import Pair
from scit.patching import CLEAN, Patch


def scores(model, patch):
    pair = Pair(QUESTION, "What is 11 plus 5?", {"counterfactual": "16", "recipient": "19"})
    return interchange(model, [pair], [patch])[["logp_counterfactual", "logp_recipient"]].to_numpy()


@pytest.fixture(scope="module")
def lm():
    return trained(tiny_config(), "plain")[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_peft_model_scores_as_its_file_does(family, tmp_path):
    state, adapted = trained(config := tiny_config(family))
    write_state(state, write_base(tmp_path, config, bos=True) / "pytorch_model.bin")
    loaded, patch = load(tmp_path, steps=3, device="cpu"), Patch(step=3, segment="latent")
    markers = {"opening": VOCABULARY + 1, "closing": [VOCABULARY + 2]}
    tokenizer = byte_tokenizer(bos=True)
    model = wrap(adapted.train(), tokenizer, steps=3, projection=loaded.projection, **markers)
    assert scores(model, patch) == pytest.approx(scores(loaded, patch), abs=1e-3)
    assert any(p.requires_grad for p in adapted.parameters())


@pytest.mark.parametrize("style", [None, "scratchpad"])
def test_an_ordinary_model_is_a_baseline(style, lm, tmp_path):
    lm.save_pretrained(write_base(tmp_path, lm.config))
    assert wrap(lm, byte_tokenizer(), style=style).format == load(tmp_path, style=style).format


def test_the_tokenizer_is_copied_without_truncation_or_padding(lm):
    tokenizer = byte_tokenizer(bos=True)
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=64)
    model = wrap(lm, tokenizer, steps=1, opening="<s>", closing="</s>", prefix="###", suffix="\n")
    assert model.prompt_ids(QUESTION) == (BOS, *byte_tokenizer()(QUESTION + "\n").input_ids, BOS)
    assert (model.format.closing, model.format.prefix) == ((END,), "###")
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 4
    assert wrap(lm, tokenizer, bos=False).format.bos is None


def test_an_output_layer_may_be_trained_or_adapted():
    def adapted(**options):
        return get_peft_model(trained(tiny_config(tied=False), "plain")[1], LoraConfig(**options))

    kept = adapted(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    with torch.no_grad():
        for name, weight in kept.named_parameters():
            weight.mul_(2 if "modules_to_save" in name else 1)
    for peft in (kept, adapted(target_modules=["lm_head"], init_lora_weights=False)):
        found = scores(wrap(nn.DataParallel(peft), byte_tokenizer()), Patch(segment=None))
        merged = wrap(peft.merge_and_unload(), byte_tokenizer())
        assert found == pytest.approx(scores(merged, Patch(segment=None)), abs=1e-3)


@pytest.mark.parametrize(
    "options, problem",
    [
        ({"closing": None}, "set closing"),
        ({"closing": ""}, "closing marker"),
        ({"opening": VOCABULARY}, "resize_token_embeddings"),
        ({"opening": ["<s>"]}, "text, an id"),
        ({"end": "stop"}, "4 tokens"),
        ({"projection": nn.Linear(16, 8)}, r"gives \[2, 8\]"),
        ({"latent": "soft", "projection": nn.Identity()}, "only one"),
        ({"cue": "So"}, "leave it out"),
        ({"projection": torch.tanh}, "torch module"),
        ({"style": "scratchpad"}, "only one"),
        ({"parse": "middle"}, "after_hash"),
        ({"max_tokens": 0}, "1 or more"),
        ({"steps": -1}, "whole number"),
    ],
)
def test_bad_wiring(options, problem, lm):
    with pytest.raises(InputError, match=problem):
        wrap(lm, byte_tokenizer(), **{"steps": 2, "closing": END} | options)


def test_bad_parts(lm):
    other = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("mamba", hidden_size=8, num_hidden_layers=1, vocab_size=9)
    )
    with pytest.raises(InputError, match="mamba"):
        wrap(other, byte_tokenizer())
    with pytest.raises(InputError, match="no output layer"):
        wrap(lm.model, byte_tokenizer())
    with pytest.raises(InputError, match="AutoTokenizer"):
        wrap(lm, "gpt2")


@pytest.mark.parametrize("sampling", [None, Sampling(samples=1, top_k=1)])
def test_the_prefix_is_fed_when_a_wrapped_model_decodes(sampling):
    own = load("tiny-latent-tail")
    pairs, text = make_pairs("balls", 4, model=own), own.format
    wiring = {"steps": own.steps, "projection": own.projection, "end": text.end, "bos": False}
    wiring |= {"opening": text.opening, "closing": text.closing, "max_tokens": 1}
    fed, free = (
        decode(wrap(own.lm, own.tokenizer, **wiring, feed_prefix=feed), pairs, [CLEAN], sampling)
        for feed in (None, False)
    )
    assert list(fed["text"]) == [f"The answer is : {p.candidates['recipient']}" for p in pairs]
    assert set(free["text"]) == {"The"}
