"""Tiny checkpoints in the published layouts, written with peft as the upstream projects do."""

import copy
import json

import torch
from peft import LoraConfig, get_peft_model
from standins import write_state
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from scit.models import codi_projection

BOS, END, VOCABULARY = 256, 257, 258
FAMILIES = ("gpt2", "llama", "qwen2", "qwen3")
OTHERS = ("gpt_neox", "gemma2", "gemma3_text", "mistral", "phi3", "olmo2")
QUESTION = "What is 12 plus 7?"


def byte_tokenizer(bos=False):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def tiny_config(family="llama", tied=True):
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family != "gpt2":
        shape |= {"intermediate_size": 24}
    if family not in ("gpt2", "gpt_neox"):
        shape |= {"num_key_value_heads": 2, "head_dim": 8}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": END}
    tokens |= {"pad_token_id": None}
    return AutoConfig.for_model(
        family, **shape, **tokens, tie_word_embeddings=tied, initializer_range=0.2
    )


def write_base(folder, config, bos=False):
    config.save_pretrained(folder)
    byte_tokenizer(bos).save_pretrained(folder)
    return folder


def trained(config, layout="codi", alpha=32):
    """A state dict in this layout, and the language model that it describes."""
    torch.manual_seed(0)
    config = copy.deepcopy(config)
    config.vocab_size += 3 * (layout != "plain")
    lm = AutoModelForCausalLM.from_config(config).eval()
    if layout == "plain":
        return lm.state_dict(), lm
    if layout == "coconut":
        parts = {"base_causallm": lm, "embedding": lm.get_input_embeddings()}
        return nn.ModuleDict(parts).state_dict(), lm
    lora = LoraConfig(r=4, lora_alpha=alpha, target_modules="all-linear", init_lora_weights=False)
    lora.fan_in_fan_out = config.model_type == "gpt2"
    lm = get_peft_model(lm, lora).eval()
    return nn.ModuleDict({"codi": lm, "prj": codi_projection(config.hidden_size)}).state_dict(), lm


def write_shards(state, folder, count, index=False, pattern="model-{:05}-of-{:05}.safetensors"):
    homes = {name: pattern.format(i % count + 1, count) for i, name in enumerate(state)}
    for file in set(homes.values()):
        write_state({name: state[name] for name in state if homes[name] == file}, folder / file)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


@torch.no_grad()
def assert_same(model, lm):
    ids = torch.tensor([model.prompt_ids(QUESTION) + model.format.closing])
    assert (model.lm(ids).logits - lm(ids).logits).abs().max() < 1e-4
