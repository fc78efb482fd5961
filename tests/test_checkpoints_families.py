"""Other projects' checkpoints, against what their own code computes from tiny stand-ins."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from family_standins import CURRICULUM, QUESTIONS, RELEASES, seeded, write_base, write_tokenizer
from mock_hub import Hub
from standins import write_state

from scit.basics import InputError
from scit.checkpoints import building, load
from scit.checkpoints.folders import save
from scit.engine import Engine
from scit.locations import releases

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected" / "families.json").read_text())


def write_standin(key, folder, base, file=None):
    """The checkpoint in `folder`, and the model that it was trained from in `base`."""
    about = EXPECTED[key]
    kind, config, shapes = about["kind"], about.get("config", {}), about["tensors"]
    shapes = EXPECTED[shapes]["tensors"] if isinstance(shapes, str) else shapes
    state = seeded(shapes, config.get("tie_word_embeddings", kind != "qwen3"), about.get("likely"))
    if key == "colar":
        write_state(state, write_base(base, kind, **config) / "pytorch_model.bin")
        path = folder / (file or "last.ckpt")
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(HERE / "fixtures" / "colar.ckpt", path)
    if key.startswith(("tts", "latent-sft")):
        write_base(folder, kind, about.get("added", ()), **config)
        return write_state(state, folder / "model.safetensors").parent
    write_base(base, kind)
    if "added" in about:
        write_tokenizer(folder, kind == "llama", about["added"])
    return write_state(state, folder / (file or "pytorch_model.bin"))


@torch.no_grad()
def plain_rollout(model, question, ids):
    """The latent count, and the log-probability of each of `ids` after the closing marker."""
    embed = model.lm.get_input_embeddings()
    prompt = embed(torch.tensor([model.prompt_ids(question)]))

    def hidden(*parts):
        return model.lm.base_model(inputs_embeds=torch.cat(parts, 1)).last_hidden_state[:, -1]

    latents = model.think(hidden(prompt), 1, [question])[:, None]
    while latents.shape[1] < model.steps:
        latent, done = model.think_or_stop(hidden(prompt, latents), latents, [question])
        if done:
            break
        latents = torch.cat([latents, latent[:, None]], 1)
    after = embed(torch.tensor([[*model.format.closing, *ids[:-1]]]))
    logits = model.lm(inputs_embeds=torch.cat([prompt, latents, after], 1)).logits[0, -len(ids) :]
    return latents.shape[1], logits.log_softmax(-1)[range(len(ids)), ids].tolist()


def assert_as_upstream(model, key):
    cases, steps = EXPECTED[key]["cases"], EXPECTED[key].get("steps", model.steps)
    model = replace(model, steps=steps, format=replace(model.format, max_tokens=5))
    for question, case in zip(QUESTIONS, cases, strict=True):
        assert list(model.prompt_ids(question)) == case["prompt"]
        count, logp = plain_rollout(model, question, case["ids"])
        assert count == case["latents"] and logp == pytest.approx(case["logp"], abs=2e-4)
    assert Engine(model).answer(QUESTIONS) == [model.tokenizer.decode(c["ids"]) for c in cases]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "known_backbones", dict)
    hub = Hub(tmp_path, monkeypatch)
    hub.gated = ()
    return hub


def publish(hub, name, key):
    preset, folder = releases()[name], hub.folder("/".join(name.split("/")[:2]))
    write_standin(key, folder, hub.folder(preset["backbone"]), preset.get("weights"))
    return folder


@pytest.mark.parametrize("name, key", RELEASES)
def test_a_release_runs_as_its_own_code_does(name, key, hub, tmp_path):
    folder = publish(hub, name, key)
    model = load(name, device="cpu")
    assert_as_upstream(model, key)
    clone = shutil.copytree(folder, tmp_path / name.split("/")[1]).joinpath(*name.split("/")[2:])
    assert (load(clone).name, load(clone).format) == (name, model.format)
    hub.online = False
    assert load(name, device="cpu").describe() == model.describe()


@pytest.mark.parametrize(
    "key, options",
    [
        ("dilgren-coconut-llama", {"steps": 6}),
        ("dilgren-multimode-llama", {"steps": 6, "family": "coconut-eos"}),
        ("dilgren-codi-llama", {"steps": 6}),
        ("cywinski-qwen3", {"steps": 6, "family": "cywinski-answer-only"}),
        ("pause-curriculum", {"steps": 6}),
        ("tts-coconut", {"steps": 6}),
        ("tts-codi", {"steps": 6}),
        ("tts-colar", {}),
        ("colar", {}),
        ("latent-sft", {"family": "latent-sft"}),
    ],
)
def test_a_run_of_ones_own_needs_no_preset_and_can_be_saved(key, options, tmp_path):
    path = write_standin(key, tmp_path / "run", base := tmp_path / "base")
    model = load(path, backbone=base if base.exists() else None, device="cpu", **options)
    save(model, tmp_path / "saved")
    assert_as_upstream(load(tmp_path / "saved", device="cpu"), key)


@pytest.mark.parametrize(
    "key, options, problem",
    [
        ("cywinski-llama", {"steps": 6}, "set family to cywinski"),
        ("tts-coconut", {}, "set steps"),
        ("dilgren-codi-llama", {"steps": 6, "family": "cywinski"}, "lacks this family's marker"),
    ],
)
def test_what_a_file_does_not_say_is_asked_for(key, options, problem, tmp_path):
    path = write_standin(key, tmp_path / "run", base := tmp_path / "base")
    with pytest.raises(InputError, match=problem):
        load(path, backbone=base if base.exists() else None, **options)


def test_the_models_of_one_release_have_their_own_hashes(hub):
    names = [
        name for name, key in RELEASES if name.startswith(CURRICULUM) and publish(hub, name, key)
    ]
    assert len({load(name).settings["checkpoint_hash"] for name in names}) == 3
    assert load(f"{CURRICULUM}/pause-curriculum").name == CURRICULUM
