"""Seeded stand-ins with the file names, tensor names and stored types of published checkpoints.

The backbone is pretrained. The rest is drawn from numpy's RandomState in the order of the tensors,
with element-wise arithmetic only, so that a seed gives the same tensors on every machine.
`expected/` holds what the upstream CODI and Coconut classes compute from the seed-0 files.
"""

import re

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = {
    "codi-gpt2": (GPT2, "pytorch_model.bin"),
    "simcot-codi-gpt2": (GPT2, "model-00001-of-00001.safetensors"),
    "coconut-gpt2": (GPT2, "checkpoint_33"),
    "codi-llama": (SMOL, "pytorch_model.bin"),
}
RANK = 128


def make_state(layout, seed=0):
    backbone = LAYOUTS[layout][0]
    model = AutoModelForCausalLM.from_pretrained(backbone).float()
    pretrained, table = model.state_dict(), model.get_input_embeddings().weight.detach()
    rng, width = np.random.RandomState(seed), table.shape[1]

    def normal(shape, std, mean=0.0):
        return torch.from_numpy((mean + std * rng.standard_normal(shape)).astype(np.float32))

    # New rows sit near real ones: GPT-2's logits are about -100, so rows near zero would win.
    near = table[rng.randint(1000, 10000, size=3).tolist()]
    grown = torch.cat([table, near + normal(near.shape, 0.01)])
    body = {name: grown if t.shape == table.shape else t for name, t in pretrained.items()}
    if layout == "coconut-gpt2":  # tied tensors share one storage here; CODI stores them twice
        return {f"base_causallm.{n}": t for n, t in body.items()} | {"embedding.weight": grown}

    state, std = {}, 0.09 if backbone == GPT2 else 0.06
    for name, tensor in body.items():
        layer, _, kind = f"codi.base_model.model.{name}".rpartition(".")
        adapted = re.search(r"(c_attn|c_fc|_proj)$", layer)
        state[f"{layer}.base_layer.{kind}" if adapted else f"{layer}.{kind}"] = tensor.bfloat16()
        if adapted and kind == "weight":
            outputs, inputs = (tensor.T if backbone == GPT2 else tensor).shape
            state[f"{layer}.lora_A.default.weight"] = normal((RANK, inputs), std)
            state[f"{layer}.lora_B.default.weight"] = normal((outputs, RANK), std)
    if layout == "simcot-codi-gpt2":
        for name, tensor in pretrained.items():  # with noise, so as not to pass for the backbone
            noise = normal(tensor.shape, 0.1) if tensor.ndim == 1 else 0
            state[f"decoder.{name}"] = (tensor + noise).bfloat16()
    for layer in ("1", "3"):
        state[f"prj.{layer}.weight"] = normal((width, width), 0.02)
        state[f"prj.{layer}.bias"] = normal(width, 0.02)
    state["prj.ln.weight"] = normal(width, 0.03, mean=0.15)  # latents as long as token embeddings
    state["prj.ln.bias"] = normal(width, 0.02)
    return state


def write_state(state, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file({name: t.detach().clone() for name, t in state.items()}, path, {"format": "pt"})
    else:
        torch.save(state, path)
    return path


def write_standin(layout, folder):
    path = write_state(make_state(layout), folder / LAYOUTS[layout][1])
    if path.suffix == ".safetensors":
        (folder / "config.json").touch()
    return path
