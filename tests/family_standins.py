"""Tiny stand-ins for the checkpoints of other projects.

`expected/families.json` has, for each, the tensors' names and shapes as that project's own class
saves them, and what its own code then computes. The values are made here from the names, with
element-wise arithmetic only, so that they are the same on every machine. `fixtures/colar.ckpt`
is a tiny model as CoLaR's class and Lightning saved it; its numbers came from CoLaR's loop, fed
scit's random numbers.
"""

import json
import re
import zlib

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

QUESTIONS = ("What is 12 plus 7?", "Ann has 3 pens.  Bob has 40. How many?", "9 - 4")
SPECIAL = ["<s>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
BOS, END, WORDS = 256, 257, 261
CURRICULUM = "bmarti44/coconut-curriculum-checkpoints"
RELEASES = [  # and the stand-in for each
    ("connordilgren/gpt2-prosqa-coconut", "dilgren-coconut"),
    ("connordilgren/gpt2-prontoqa-multimode-coconut", "dilgren-multimode"),
    ("bcywinski/codi_llama1b-answer_only", "cywinski-llama"),
    ("cds-jb/codi_qwen3-8b-answer_only", "cywinski-qwen3"),
    ("ModalityDance/latent-tts-coconut", "tts-coconut"),
    ("ModalityDance/latent-tts-codi", "tts-codi"),
    ("ModalityDance/latent-tts-colar", "tts-colar"),
    ("AlbertTan/CoLaR", "colar"),
    ("DJCheng/LLaMA3.2-1B-Instruct-Latent-SFT-Top10", "latent-sft"),
    (CURRICULUM, "pause-curriculum"),
    (f"{CURRICULUM}/pause-multipass", "pause-multipass"),
    (f"{CURRICULUM}/coconut", "dilgren-coconut"),
]


def write_tokenizer(folder, bos, added=()):
    """Bytes, Llama 3's special tokens and `###`, then `added`."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(["###", *added])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "<|eot_id|>"}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_base(folder, kind, added=(), **changes):
    """A configuration and a tokenizer. Qwen's embeddings are padded, as the real ones are."""
    config = {"model_type": kind, "vocab_size": WORDS, "bos_token_id": BOS, "eos_token_id": END}
    if kind == "gpt2":
        config |= {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 256}
    else:
        config |= {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 24}
        config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
        config |= {
            "tie_word_embeddings": kind == "llama",
            "vocab_size": WORDS + 3 * (kind != "llama"),
        }
    write_tokenizer(folder, kind == "llama", added)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def seeded(shapes, tied=True, likely=None):
    """A state dict with these shapes. `likely` is a stop token, and a factor on its logit."""
    state = {}
    for name, shape in shapes.items():
        table = re.search(r"(wte|embed_tokens|^embedding" + "|lm_head" * tied + r")\.weight", name)
        rng = np.random.RandomState(zlib.crc32(b"table" if table else name.encode()))
        gain = len(shape) == 1 and name.endswith("weight")
        values = gain + (0.1 if "lora" in name else 0.3) * rng.standard_normal(shape)
        if likely and (table if tied else "lm_head" in name):
            values[likely[0]] *= likely[1]
        state[name] = torch.from_numpy(values).bfloat16().float()
    return state
