"""The presets, through a mock of the Hub that opens no socket."""

import json
import shutil
import time
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
import transformers
from family_standins import RELEASES
from huggingface_hub import errors
from mock_hub import MAIN, Hub
from peft import LoraConfig, get_peft_model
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
from scit.checkpoints import building as bases
from scit.checkpoints import fingerprint, load
from scit.checkpoints.building import empty_lm, make_config
from scit.checkpoints.folders import pretrained, save
from scit.locations import known_backbones, pinned, releases
from scit.models import Format, LatentModel
from scit.models.scratch import scratch_model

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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub, small = Hub(tmp_path, monkeypatch), known_backbones()
    for known in small.values():
        config = known["config"]
        config |= {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        if config["model_type"] == "llama":
            config |= {"intermediate_size": 12, "num_key_value_heads": 1}
    monkeypatch.setattr(bases, "known_backbones", lambda: small)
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


def test_every_preset_is_tested():
    assert releases().keys() == PUBLISHED.keys() | {name for name, _ in RELEASES}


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
    (hub.folder("lab/other") / "config.json").write_text('{"model_type": "mamba"}')
    (hub.folder("lab/other") / "model.safetensors").touch()
    publish(hub, name := "internlm/SIM_COT-LLaMA3-CODI-3B")
    (hub.folder(name) / "model-00003-of-00003.safetensors").unlink()
    for model, options, problem in [
        ("lab/other", {}, "mamba"),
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


def busy(status=429, **headers):
    return errors.HfHubHTTPError("busy", response=Mock(status_code=status, headers=headers))


@pytest.mark.parametrize("call", ["model_info", "hf_hub_download"])
def test_a_busy_hub_is_asked_again(call, hub, monkeypatch):
    lm, waits = publish(hub, "zen-E/CODI-gpt2"), []
    answer, refusals = getattr(hub, call), [busy(503), busy(**{"Retry-After": "7"})]

    def sometimes(*arguments, **options):
        if refusals:
            raise refusals.pop()
        return answer(*arguments, **options)

    monkeypatch.setattr(huggingface_hub, call, sometimes)
    monkeypatch.setattr(time, "sleep", waits.append)
    assert_same(load("zen-E/CODI-gpt2", device="cpu"), lm)
    assert waits == [7, 2]
    monkeypatch.setattr(huggingface_hub, call, Mock(side_effect=busy()))
    publish(hub, other := "connordilgren/gpt2-gsm8k-coconut")
    with pytest.raises(InputError, match="limiting requests .HTTP 429.; try again") as refusal:
        load(other)
    assert "network" not in str(refusal.value)


def two_commits(hub, family="llama"):
    """A public model at `main`, and another at the commit that `main` will move to."""
    _, lm = trained(config := tiny_config(family), "plain")
    lm.save_pretrained(write_base(hub.folder("lab/base"), config))
    with torch.no_grad():
        lm.get_input_embeddings().weight.mul_(2)
    lm.save_pretrained(write_base(hub.folder("lab/base", "b" * 40), config))


def test_a_pinned_name_outlives_a_move_of_main(hub):
    two_commits(hub)
    name, recorded = pinned("lab/base"), fingerprint("lab/base")
    hub.online = False
    assert pinned("lab/base") == name == f"lab/base@{MAIN}"
    hub.online, hub.main = True, "b" * 40
    assert (load(name).name, load(name).settings["checkpoint_hash"]) == ("lab/base", recorded)
    assert fingerprint("lab/base") != recorded and pinned("tiny-natural") == "tiny-natural"


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_a_trained_adapter_keeps_its_backbones_commit(family, hub, tmp_path, monkeypatch):
    two_commits(hub, family)
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", Mock(side_effect=AssertionError))
    lm, tokenizer = pretrained("lab/base", added=3)
    assert not lm.train().use_kernels and all(p.requires_grad for p in lm.parameters())
    options = {"target_modules": "all-linear", "fan_in_fan_out": family == "gpt2"}
    peft = get_peft_model(lm, LoraConfig(r=2, lora_alpha=4, init_lora_weights=False, **options))
    layers = [name for name, module in lm.named_modules() if hasattr(module, "lora_A")]
    model = LatentModel(lm, tokenizer.backend_tokenizer, Format((259,), (260,), 257), 2)
    save(model, tmp_path / "run", lora={"alpha": 4, "backbone": "lab/base", "layers": layers})
    hub.main = "b" * 40
    opened = load(tmp_path / "run", device="cpu")
    assert opened.settings["backbone_revision"] == MAIN
    assert_same(opened, peft.eval())


def test_a_peft_folders_hash_follows_its_backbone_on_the_hub(hub, tmp_path):
    two_commits(hub)
    peft = get_peft_model(trained(tiny_config(), "plain")[1], LoraConfig(target_modules=["q_proj"]))
    peft.save_pretrained(folder := tmp_path / "adapter")
    options = json.loads((folder / "adapter_config.json").read_text())
    options["base_model_name_or_path"] = "lab/base"
    (folder / "adapter_config.json").write_text(json.dumps(options))
    before = load(folder).settings
    assert (before["backbone_revision"], before["checkpoint_hash"]) == (MAIN, fingerprint(folder))
    hub.main = "b" * 40
    assert fingerprint(folder) != before["checkpoint_hash"]


def test_models_in_one_repository_are_told_apart(hub):
    for steps in (2, 3):
        save(
            scratch_model(["a"], layers=1, width=16, steps=steps),
            hub.folder("lab/runs") / f"t{steps}",
        )
    two, three = (load(f"lab/runs/t{steps}@{MAIN}") for steps in (2, 3))
    assert (two.steps, three.steps) == (2, 3)
    assert two.settings["checkpoint_hash"] != three.settings["checkpoint_hash"]
    hub.online = False
    with pytest.raises(InputError, match="no known model"):  # A mistyped path goes nowhere.
        load("lab/runs/t2")


def test_the_largest_sim_cot_release_takes_float16_for_its_sixteen_bits(hub, monkeypatch):
    monkeypatch.setattr("scit.checkpoints.default_dtype", lambda *_: torch.bfloat16)  # as on a GPU
    names = [f"internlm/SIM_COT-LLaMA3-CODI-{size}" for size in ("1B", "3B", "8B")]
    for name in names:
        publish(hub, name)
    assert [load(name).lm.dtype for name in names[1:]] == [torch.bfloat16, torch.float16]
