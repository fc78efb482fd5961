"""The presets, through a mock of the Hub that opens no socket."""

import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from standins import write_state
from tiny_checkpoints import (
    assert_same,
    byte_tokenizer,
    tiny_config,
    trained,
    write_base,
    write_shards,
)

from scit.basics import InputError
from scit.checkpoints import base_models as bases
from scit.checkpoints import fingerprint, load
from scit.checkpoints.base_models import make_config
from scit.checkpoints.building import empty_lm
from scit.checkpoints.folders import save
from scit.locations import known_backbones, releases
from scit.models.scratch import scratch_model

MAIN = "a" * 40
GPT2, SIMCOT_1B = "openai-community/gpt2", "internlm/SIM_COT-LLaMA3-CODI-1B"
# Hub id: weight file or number of shards, width of the real model, latent steps
PUBLISHED = {
    "zen-E/CODI-gpt2": ("pytorch_model.bin", 768, 6),
    "zen-E/CODI-llama3.2-1b-Instruct": ("pytorch_model.bin", 2048, 6),
    "internlm/SIM_COT-GPT2-CODI": (1, 768, 6),
    SIMCOT_1B: ("model.safetensors", 2048, 6),
    "internlm/SIM_COT-LLaMA3-CODI-3B": (3, 3072, 6),
    "internlm/SIM_COT-LLaMA3-CODI-8B": (7, 4096, 6),
    "internlm/SIM_COT-GPT2-Coconut": ("checkpoint_28", 768, 10),
    "connordilgren/gpt2-gsm8k-coconut": ("checkpoint_33", 768, 6),
}


class Hub:
    """Repositories in one folder; downloads go to a cache with huggingface_hub's layout."""

    def __init__(self, root):
        self.remote, self.cache, self.fetched, self.online = root / "hub", root / "cache", [], True

    def folder(self, name, commit=None):
        path = self.remote / name / (commit or releases().get(name, {}).get("revision", MAIN))
        path.mkdir(parents=True, exist_ok=True)
        return path

    def model_info(self, name, revision=None, timeout=None):
        path = self.remote / name / (revision or MAIN)
        if not self.online:
            raise errors.OfflineModeIsEnabled("offline mode is enabled")
        if name.startswith("meta-llama/"):
            raise errors.GatedRepoError("gated", response=Mock(headers={}))
        if not path.exists():
            kind = "Revision" if path.parent.exists() else "Repository"
            raise getattr(errors, f"{kind}NotFoundError")("not found", response=Mock(headers={}))
        files = [SimpleNamespace(rfilename=file.name) for file in path.iterdir()]
        return SimpleNamespace(sha=path.name, siblings=files)

    def hf_hub_download(self, name, file, revision=None):
        commit = self.model_info(name, revision).sha
        store = self.cache / f"models--{name.replace('/', '--')}"
        for folder in (store / "snapshots" / commit, store / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        if revision is None:
            (store / "refs" / "main").write_text(commit)
        self.fetched.append((name, file))
        return shutil.copy(self.remote / name / commit / file, store / "snapshots" / commit)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub, small = Hub(tmp_path), known_backbones()
    for known in small.values():
        config = known["config"]
        config |= {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        if config["model_type"] == "llama":
            config |= {"intermediate_size": 12, "num_key_value_heads": 1}
    monkeypatch.setattr(bases, "known_backbones", lambda: small)
    monkeypatch.setattr(huggingface_hub, "model_info", hub.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in (GPT2, SIMCOT_1B):
        byte_tokenizer().save_pretrained(hub.folder(name))
    return hub


def publish(hub, name):
    backbone, file, folder = releases()[name]["backbone"], PUBLISHED[name][0], hub.folder(name)
    config = make_config(bases.known_backbones()[backbone]["config"], backbone)
    state, lm = trained(config, "coconut" if "coconut" in name.lower() else "codi")
    if name.startswith("internlm"):
        state["expainable_llm.weight" if "Coconut" in name else "decoder.weight"] = torch.ones(2)
        (folder / "config.json").touch()
    if isinstance(file, int):
        write_shards(state, folder, file, index=file == 7)
    else:
        write_state(state, folder / file)
    return lm


def test_every_preset_is_listed_here():
    assert releases().keys() == PUBLISHED.keys()


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_release_opens_with_no_other_argument(name, hub):
    lm, (_, width, steps) = publish(hub, name), PUBLISHED[name]
    model = load(name, device="cpu")
    assert_same(model, lm)
    assert known_backbones()[model.settings["backbone"]]["config"]["hidden_size"] == width
    assert (model.name, model.steps, model.trained_steps) == (name, steps, steps)
    assert model.settings["revision"] == model.settings["checkpoint_hash"] == fingerprint(name)
    assert model.settings["revision"] == hub.folder(name).name and "assumed" not in model.settings
    text = model.format
    if width > 768:
        assert (text.bos, text.end, text.opening, text.closing) == (
            128000,
            128009,
            (128257,),
            (128258,),
        )
    elif "coconut" in name.lower():
        assert (text.bos, text.opening, text.closing, text.prefix) == (
            None,
            (50257,),
            (50258,),
            "###",
        )
    else:
        assert (text.bos, text.end, text.opening, text.closing) == (None, 50256, (50258,), (50259,))
    assert all(home == name or "token" in file for home, file in hub.fetched)
    hub.online = False
    assert load(name, device="cpu").describe() == model.describe()


@pytest.mark.parametrize(
    "name, size",
    [
        (GPT2, 124_439_808),
        ("meta-llama/Llama-3.2-1B-Instruct", 1_235_814_400),
        ("meta-llama/Llama-3.2-3B-Instruct", 3_212_749_824),
        ("meta-llama/Llama-3.1-8B-Instruct", 8_030_261_248),
    ],
)
def test_the_kept_configurations_have_the_published_sizes(name, size):
    with torch.device("meta"):
        lm = empty_lm(make_config(known_backbones()[name]["config"], name), torch.bfloat16)
    assert lm.num_parameters() == size


def test_a_downloaded_release_keeps_its_preset_only_under_its_own_name(hub, tmp_path):
    publish(hub, name := "internlm/SIM_COT-GPT2-Coconut")
    clone = shutil.copytree(hub.folder(name), tmp_path / "SIM_COT-GPT2-Coconut")
    for path in (clone, clone / "checkpoint_28"):
        model = load(path, steps=4)
        assert (model.steps, model.trained_steps) == (4, 10) and name in model.settings["assumed"]
    renamed = clone.rename(tmp_path / "mine")
    with pytest.raises(InputError, match="set steps"):
        load(renamed)
    assert f"taken to be {GPT2}" in load(renamed, steps=4).settings["assumed"]


def test_other_repositories(hub):
    save(scratch_model(["a"], layers=1, width=16, steps=3), hub.folder("lab/ours"))
    folder = write_base(hub.folder("lab/theirs", "b" * 40), tiny_config())
    write_state(trained(tiny_config())[0], folder / "model.safetensors")
    (folder / "pytorch_model.bin").touch()
    assert (load("lab/ours").name, fingerprint("lab/ours")) == ("lab/ours", MAIN)
    assert load("lab/theirs", steps=2, revision="b" * 40).settings["revision"] == "b" * 40
    assert ("lab/theirs", "pytorch_model.bin") not in hub.fetched


def test_refusals_come_before_any_weights_are_downloaded(hub):
    (hub.folder("lab/other") / "config.json").write_text('{"model_type": "mistral"}')
    (hub.folder("lab/other") / "model.safetensors").touch()
    publish(hub, name := "internlm/SIM_COT-LLaMA3-CODI-3B")
    (hub.folder(name) / "model-00003-of-00003.safetensors").unlink()
    for model, options, problem in [
        ("lab/other", {}, "mistral architecture"),
        (name, {}, "lacks the shard model-00003"),
        (name, {"style": "scratchpad"}, "style does not apply"),
        (name, {"revision": "b" * 40}, "no such revision"),
        ("lab/absent", {}, "no such repository.*zen-E/CODI-gpt2"),
        ("meta-llama/Llama-3.2-1B", {}, "gated.*hf auth login"),
    ]:
        with pytest.raises(InputError, match=problem):
            load(model, **options)
    assert all(file.endswith(".json") for _, file in hub.fetched)


def test_no_network(hub):
    hub.online = False
    for call, name in [(load, "zen-E/CODI-gpt2"), (load, "lab/any"), (fingerprint, "lab/any")]:
        with pytest.raises(InputError, match=f"{name}.*offline.*network"):
            call(name)
    assert fingerprint("zen-E/CODI-gpt2") == "fd641b3d3edc59e4f534b55588e906588c9e36bb"


def test_a_download_that_breaks_off(hub, monkeypatch):
    publish(hub, "zen-E/CODI-gpt2")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=TimeoutError()))
    with pytest.raises(InputError, match="TimeoutError.*network"):
        load("zen-E/CODI-gpt2")
