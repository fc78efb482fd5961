"""Checkpoints as training scripts leave them, against peft's and transformers' own forward."""

import argparse
import copy
import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import save_model
from standins import write_state
from test_checkpoints import base as base
from test_checkpoints import codi as codi
from tiny_checkpoints import (
    END,
    QUESTION,
    VOCABULARY,
    assert_same,
    byte_tokenizer,
    tiny_config,
    trained,
    write_base,
)
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from scit.basics import InputError
from scit.checkpoints import fingerprint, load
from scit.checkpoints.folders import save
from scit.engine import Engine
from scit.locations import local_files
from scit.models import Blind, Settled, codi_projection
from scit.models.scratch import scratch_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FIXTURES = Path(__file__).parent / "fixtures"


def opened(content, base, folder, **options):
    torch.save(content, folder / "last.pt")
    return load(folder / "last.pt", **{"backbone": base, "steps": 2, "device": "cpu"} | options)


def adapted(lm, name="default", **options):
    """`lm` under peft, with everything that peft trains moved from where it started."""
    settings = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | options)
    peft = get_peft_model(lm, settings, adapter_name=name).eval()
    with torch.no_grad():
        for weight in (weight for weight in peft.parameters() if weight.requires_grad):
            weight += 0.2 * torch.randn_like(weight)
    return peft


@pytest.mark.parametrize(
    "old, new",
    [
        ("^", "module."),
        ("^", "_orig_mod.module."),
        ("^", "module._orig_mod._fsdp_wrapped_module."),
        ("^", "_forward_module.model."),
        ("^codi.", "codi._orig_mod."),
        (".self_attn.", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn."),
        (".default.", ".mine."),
    ],
)
def test_wrappers_and_names(old, new, base, codi, tmp_path):
    state = {f"^{name}".replace(old, new).lstrip("^"): t for name, t in codi[0].items()}
    model = opened(state, base, tmp_path)
    assert_same(model, codi[1])
    assert torch.equal(model.projection.ln.bias, codi[0]["prj.ln.bias"])


@pytest.mark.parametrize("key", ["state_dict", "model", "net"])
def test_weights_beside_a_trainers_state(key, base, codi, tmp_path):
    optimizer = torch.optim.Adam(codi[1].parameters()).state_dict()
    others = {
        "optimizer": optimizer,
        "args": argparse.Namespace(out=Path()),
        "loss": torch.ones(()),
    }
    others |= {"best": np.float64(0.5), "history": defaultdict(list, loss=[np.ones(2)])}
    assert_same(opened({key: codi[0], **others}, base, tmp_path), codi[1])
    with pytest.raises(InputError, match="and 'projection'"):
        opened({key: codi[0], "projection": nn.Linear(2, 2).state_dict()}, base, tmp_path)


def test_a_tied_weight_that_safetensors_stored_once(base, codi, tmp_path):
    save_model(nn.ModuleDict({"codi": codi[1]}), tmp_path / "model.safetensors")
    assert_same(load(tmp_path, backbone=base, steps=2, device="cpu"), codi[1])


@pytest.mark.parametrize(
    "projection", [codi_projection(16, 40), codi_projection(16, norm=False), nn.Identity()]
)
def test_codi_with_any_projection_and_no_lora(projection, base, tmp_path):
    lm, hidden = trained(tiny_config(), "coconut")[1], torch.randn(3, 16)
    model = opened(nn.ModuleDict({"codi": lm, "prj": projection}).state_dict(), base, tmp_path)
    assert_same(model, lm)
    assert torch.equal(model.think(hidden, 1), projection(hidden))


def test_codi_without_remove_eos(base, codi, tmp_path):
    text = opened(codi[0], base, tmp_path, family="codi-eos").format
    assert (text.opening, text.closing) == ((END, VOCABULARY + 1), (VOCABULARY + 2, END))


ADAPTERS = [
    {"name": "mine"},
    {"use_rslora": True},
    {
        "target_modules": ["q_proj", "v_proj"],
        "alpha_pattern": {"v_proj": 20},
        "rank_pattern": {"v_proj": 2},
    },
    {"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
    {"modules_to_save": ["embed_tokens"]},
    {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    {"target_modules": ["embed_tokens"]},
    {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
]


@pytest.mark.parametrize("options", ADAPTERS, ids=str)
def test_codi_with_an_adapter_config_beside_it(options, base, tmp_path):
    peft = adapted(trained(tiny_config(), "coconut")[1], **options)
    peft.active_peft_config.save_pretrained(tmp_path)
    model = opened(nn.ModuleDict({"codi": peft}).state_dict(), base, tmp_path)
    assert_same(model, peft)
    assert model.settings["lora_alpha"] == 6 and "lora_alpha" not in model.settings["assumed"]


@pytest.mark.parametrize(
    "family, tied, options",
    [
        *(("llama", True, options) for options in ADAPTERS),
        ("llama", False, ADAPTERS[3]),
        ("gpt2", True, {"target_modules": ["c_proj", "wte"], "bias": "all"}),
        ("gpt_neox", False, {"target_modules": ["query_key_value", "lm_head"]}),
        ("gemma2", True, {"target_modules": ["q_proj", "embed_tokens"]}),
    ],
    ids=str,
)
def test_a_peft_folder(family, tied, options, tmp_path):
    lm = trained(config := tiny_config(family, tied), "plain")[1]
    lm.save_pretrained(public := write_base(tmp_path / "public", config))
    lm.name_or_path = str(public)
    (peft := adapted(lm, **options)).save_pretrained(tmp_path / "adapter")
    assert_same(load(tmp_path / "adapter", device="cpu"), peft)


@pytest.fixture
def public(tmp_path):
    lm = trained(config := tiny_config(), "plain")[1]
    lm.save_pretrained(folder := write_base(tmp_path / "public", config))
    return folder, lm


def test_a_peft_folder_with_added_markers_is_a_latent_model(public, tmp_path):
    (tokenizer := byte_tokenizer()).add_tokens(
        ["<|latent|>", "<|end-latent|>", "<a>", "<|start-latent|>"]
    )
    public[1].resize_token_embeddings(len(tokenizer), mean_resizing=False)
    (peft := adapted(public[1])).save_pretrained(tmp_path / "run", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "run")
    with pytest.raises(InputError, match="set backbone"):
        load(tmp_path / "run", steps=2)
    model = load(tmp_path / "run", backbone=public[0], steps=2, device="cpu")
    assert (model.format.opening, model.format.closing) == ((VOCABULARY + 3,), (VOCABULARY + 1,))
    assert_same(model, peft)


def test_an_adapter_beside_a_whole_model_is_applied_as_transformers_does(public):
    folder, lm = public
    (peft := adapted(copy.deepcopy(lm))).save_pretrained(folder)
    assert_same(model := load(folder, device="cpu"), peft)
    assert "adapter_model.safetensors is applied" in model.settings["assumed"]
    assert_same(load(folder / "adapter_model.safetensors", device="cpu"), peft)
    assert_same(alone := load(folder / "model.safetensors", device="cpu"), lm)
    assert alone.settings["checkpoint_hash"] != model.settings["checkpoint_hash"]


@pytest.mark.parametrize(
    "settings, problem",
    [
        (LoraConfig(target_modules=["q_proj"], use_dora=True), "use_dora"),
        (LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3]), "trainable_token"),
        (LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa", r=2), "pissa"),
        (IA3Config(target_modules=["q_proj"], feedforward_modules=[]), "IA3"),
    ],
)
def test_an_adapter_that_is_more_than_lora_is_named(settings, problem, public, tmp_path):
    get_peft_model(public[1], settings).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match=f"{problem}.*scit.wrap"):
        load(tmp_path / "adapter", backbone=public[0])


def test_refusals_name_the_cause(base, codi, tmp_path):
    second = {name.replace(".default.", ".other."): t for name, t in codi[0].items()}
    lora_only = {name: t for name, t in codi[0].items() if ".lora_" in name}
    as_coconut = {name.replace("codi.", "base_causallm."): t for name, t in codi[0].items()}
    for content, problem in [
        (codi[0] | second, r"several adapters \(default, other\)"),
        ({"_fsdp_wrapped_module._flat_param": torch.ones(9)}, "share of an FSDP"),
        ({name: torch.ones(0) for name in codi[0]}, "DeepSpeed"),
        (as_coconut, "set lora_alpha"),
        (
            trained(tiny_config(), "plain")[0] | {"mine.weight": torch.ones(2)},
            "unknown tensor mine",
        ),
        (lora_only, "no file with a whole model's weights in base"),
    ]:
        with pytest.raises(InputError, match=problem):
            opened(content, base, tmp_path)
    (tmp_path / "last.pt").rename(tmp_path / "__0_0.distcp")
    with pytest.raises(InputError, match="dcp_to_torch_save"):
        load(tmp_path, backbone=base, steps=2)


def test_architectures_whose_files_have_other_names_than_their_weights(tmp_path):
    experts = tiny_config("mixtral", tied=False)
    text = tiny_config("gemma3_text").to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 4}
    seeing = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    for config in (tiny_config("gpt_neox", tied=False), experts, seeing):
        lm = AutoModelForCausalLM.from_config(config).eval()
        lm.save_pretrained(write_base(tmp_path / config.model_type, config))
        assert_same(model := load(tmp_path / config.model_type, device="cpu"), lm)
        assert not model.lm.use_kernels


def test_the_hash_covers_a_separate_backbone(base, codi, tmp_path):
    file = write_state(codi[0], tmp_path / "run" / "pytorch_model.bin")
    folder = shutil.copytree(base, tmp_path / "base")
    before = load(file, backbone=folder, steps=2).settings["checkpoint_hash"]
    assert before == fingerprint(file, folder) == fingerprint(file, base)
    assert {file, folder / "config.json"} < set(local_files(file, folder))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert load(file, backbone=folder, steps=2).settings["checkpoint_hash"] != before


def test_a_changed_model_does_not_claim_its_checkpoints_hash(base, codi, tmp_path):
    model = opened(codi[0], base, tmp_path)
    first = model.describe()["checkpoint_hash"]
    Engine(model).answer([QUESTION])
    model.lm(torch.tensor([[1, 2]]), output_hidden_states=True)
    assert replace(model, steps=1).describe()["checkpoint_hash"] == first
    others = [replace(model, projection=nn.Identity()).describe()]
    with model.lm.model.norm.register_forward_hook(lambda *_: None):
        others.append(model.describe())
    assert "changed_from" not in model.describe()
    model.lm.model.norm.weight.data.mul_(2)
    others.append(model.describe())
    assert len({first, *(other["checkpoint_hash"] for other in others)}) == 4
    assert {other["changed_from"] for other in others} == {first}


CHANGES = """
from functools import partial
import torch
from scit.checkpoints import load

def add(module, given, out, by):
    return out + by

def scaled(module, given, out):
    return out * SCALE if type(module).__name__ in {"LayerNorm", "RMSNorm", "Other"} else out

def hash_after(change):
    model = load("tiny-natural", device="cpu")
    change(model, model.lm.transformer.ln_f)
    return model.describe()["checkpoint_hash"]

def subclass(factor):
    class Scaled(torch.nn.LayerNorm):
        def forward(self, x):
            return factor * super().forward(x)
    return lambda model, norm: setattr(norm, "__class__", Scaled)

def steer(axis):
    hook = partial(add, by=torch.eye(64)[axis])
    return lambda model, norm: norm.register_forward_hook(hook)

changes = [
    *(steer(0), steer(1), subclass(2), subclass(3)),
    lambda model, norm: norm.register_forward_hook(lambda m, given, out: out * model.steps),
    lambda model, norm: norm.register_forward_hook(lambda m, given, out: out + model.steps),
    lambda model, norm: setattr(norm, "forward", lambda x: x),
    lambda model, norm: norm.weight.data.mul_(2),
]
hashes = list(map(hash_after, changes))
for SCALE in (2, 3):
    hashes.append(hash_after(lambda model, norm: norm.register_forward_hook(scaled)))
"""


def test_a_changed_models_hash_follows_the_change_and_not_the_process():
    exec(CHANGES, here := {"__name__": "notebook"})
    assert len(set(here["hashes"])) == 10
    assert all(one.startswith("changed-") for one in here["hashes"])
    command = [sys.executable, "-c", f"\n\n{CHANGES}print(*hashes)"]
    there = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert there.split() == here["hashes"]


def test_a_hook_before_all_modules_is_a_change():
    model = load("tiny-natural", device="cpu")
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: None):
        assert "changed_from" in model.describe()
    assert "changed_from" not in model.describe()


def test_saving_replaces_only_what_scit_wrote(public, tmp_path):
    model, folder = scratch_model([QUESTION], layers=1, width=16), public[0]
    theirs = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(InputError, match="scit did not write it"):
        save(model, folder, overwrite=True)
    assert all(path.read_bytes() == content for path, content in theirs.items())
    assert not (folder / "scit.json").exists()
    save(model, older := shutil.copytree(FIXTURES / "checkpoint-v1" / "whole", tmp_path / "old"))
    assert load(older).layers == 1


@pytest.mark.parametrize("name", ["whole", "blind", "adapter"])
def test_a_version_1_checkpoint_opens_whole(name, monkeypatch):
    """The fixtures, and what they are compared with, were written by version 0.1.0."""
    monkeypatch.chdir(FIXTURES / "checkpoint-v1")
    model, then = load(name, device="cpu"), json.loads(Path("then.json").read_text())[name]
    now = json.loads(json.dumps(model.describe() | vars(model.format)))
    if name == "adapter":  # The hash now covers the backbone's folder too.
        assert now.pop("checkpoint_hash") != then["about"].pop("checkpoint_hash")
    assert then["about"].items() <= now.items() and model.trained_on == then["trained_on"]
    assert model.stop == (Settled(0.3, 3) if name == "whole" else None)
    assert model.blind == (Blind("answer", ("prompt",), ((1, 0),)),) * (name == "blind")
    weights = [*model.lm.parameters(), *model.projection.parameters()]
    assert [w.abs().sum().item() for w in weights] == pytest.approx(then["weights"], rel=1e-5)
    assert Engine(model).answer([QUESTION]) == then["answer"]
