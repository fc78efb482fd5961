"""Full-size files on pretrained backbones, against values from the upstream classes."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from standins import GPT2, LAYOUTS, SMOL, write_standin
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from scit.checkpoints import load
from scit.checkpoints.building import make_config
from scit.engine import Engine
from scit.locations import known_backbones
from scit.pairs import Pair
from scit.patching import Patch

HERE = Path(__file__).parent
LABELS = ("counterfactual", "recipient", "third", "fourth")
CLEAN = [Patch(segment=None)]


class Ids:
    """A tokenizer that decodes to the ids themselves."""

    def __init__(self, tokenizer):
        self.model, self.encode = tokenizer.model, tokenizer.encode

    def decode(self, ids):
        return json.dumps(ids)


@pytest.fixture
def standin(layout, tmp_path):
    path = write_standin(layout, tmp_path)
    yield path
    path.unlink()


def assert_matches(model, cases):
    engine = Engine(model)
    pairs = [
        Pair(case["prompt"], case["prompt"], dict(zip(LABELS, case["logp"], strict=True)))
        for case in cases
    ]
    ids = [[i for i in case["greedy_ids"] if i != model.format.end] for case in cases]
    scores = [list(case["logp"].values()) for case in cases]
    alone = Engine(model, batch_size=1)
    for runner in (engine, alone):
        found = runner.interchange(pairs, CLEAN)[[f"logp_{label}" for label in LABELS]].to_numpy()
        print("largest gap", abs(found - scores).max())
        assert abs(found - scores).max() < 2e-3
        assert list(map(json.loads, runner.answer([case["prompt"] for case in cases]))) == ids


@pytest.mark.parametrize("layout", LAYOUTS)
def test_standin_matches_upstream_and_loads_in_bounded_memory(layout, standin, capfd):
    expected = json.loads((HERE / "expected" / f"{layout}.json").read_text())
    backbone = SMOL if expected["backbone"] == SMOL else None  # GPT-2 shows in the shapes
    capfd.readouterr()
    model = load(standin, backbone=backbone, steps=6, device="cpu")
    assert capfd.readouterr() == ("", "")
    assert model.settings["backbone"] == expected["backbone"]
    for case in expected["cases"]:
        assert list(model.prompt_ids(case["prompt"])) == case["input_ids"]
    text = replace(model.format, max_tokens=8)
    assert_matches(replace(model, format=text, tokenizer=Ids(model.tokenizer)), expected["cases"])
    if sys.platform == "linux" and not backbone:
        command = [sys.executable, HERE / "peak_memory.py", standin, "float32", "6"]
        peak, size = map(int, subprocess.check_output(command).split())
        assert size <= peak < 1.5 * size


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_an_ordinary_model_scores_and_writes_as_transformers_does(name):
    model, question = load(name, device="cpu"), "What is 12 plus 7?"
    lm = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(f"{question}\nThe answer is:").input_ids
    answer = [*tokenizer(" 19").input_ids, tokenizer.eos_token_id]
    with torch.no_grad():
        logp = lm(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    written = lm.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
    engine = Engine(replace(model, format=replace(model.format, max_tokens=4)))
    pair = Pair(question, question, {"counterfactual": "5", "recipient": "19"})
    found = engine.interchange([pair], CLEAN)["logp_recipient"][0]
    assert model.steps == 0 and model.name == name and len(model.settings["revision"]) == 40
    assert found == pytest.approx(logp[range(len(answer)), answer].sum().item(), abs=1e-3)
    text = tokenizer.decode(written[0, len(prompt) :], skip_special_tokens=True)
    assert engine.answer([question]) == [text]


def test_the_gpt2_preset_is_the_published_configuration():
    ours, theirs = (
        make_config(known_backbones()[GPT2]["config"], GPT2),
        AutoConfig.from_pretrained(GPT2),
    )
    differ = {key for key, value in ours.to_dict().items() if theirs.to_dict()[key] != value}
    assert differ <= {"_name_or_path", "architectures"}
