"""Loading files and folders, on tiny configurations."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import cycle, product
from pathlib import Path

import pytest
import torch
from standins import write_state
from tiny_checkpoints import (
    BOS,
    END,
    FAMILIES,
    OTHERS,
    QUESTION,
    VOCABULARY,
    assert_same,
    byte_tokenizer,
    tiny_config,
    trained,
    write_base,
    write_shards,
)
from transformers import AutoModelForCausalLM

from scit import locations
from scit.basics import InputError
from scit.checkpoints import fingerprint, load
from scit.checkpoints.folders import save
from scit.checkpoints.weights import Weights
from scit.cli import main
from scit.engine import Engine
from scit.models import Settled
from scit.models.scratch import scratch_model, word_tokenizer

CODI = "codi.base_model.model."
QUERY = CODI + "model.layers.1.self_attn.q_proj."


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"), tiny_config())


@pytest.fixture(scope="module")
def codi():
    return trained(tiny_config())


@pytest.fixture
def file(codi, tmp_path):
    return write_state(codi[0], tmp_path / "run" / "pytorch_model.bin")


@pytest.fixture
def own(tmp_path):
    save(scratch_model([QUESTION], layers=1, width=16, steps=3), tmp_path / "own")
    return tmp_path / "own"


def refusal(*args, **options):
    with pytest.raises(InputError) as caught:
        load(*args, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "family, layout, tied",
    [
        *product(FAMILIES[:2], ("codi", "coconut", "plain"), (True, False)),
        *zip(FAMILIES[2:] + OTHERS, cycle(("codi", "coconut", "plain")), cycle((True, False))),
    ],
)
def test_every_layout_on_every_family(family, layout, tied, tmp_path, capfd, recwarn):
    config = tiny_config(family, tied)
    state, lm = trained(config, layout)
    write_state(state, write_base(tmp_path, config) / "model.safetensors")
    capfd.readouterr(), recwarn.clear()
    model = load(tmp_path, steps=0 if layout == "plain" else 2, device="cpu")
    assert capfd.readouterr() == ("", "") and not recwarn
    assert_same(model, lm)
    assert model.tokens(QUESTION) == byte_tokenizer()(QUESTION).input_ids
    assert (model.lm.lm_head.weight is model.lm.get_input_embeddings().weight) == tied
    assert not any(
        p.requires_grad for p in [*model.lm.parameters(), *model.projection.parameters()]
    )
    assert not model.lm.training and model.settings["layout"] == layout
    assert str(tmp_path) not in json.dumps(model.describe())
    assert (
        len(Engine(replace(model, format=replace(model.format, max_tokens=2))).answer(["a"])) == 1
    )


def test_a_head_that_differs_is_untied_whatever_the_base_says(base, tmp_path):
    state, lm = trained(tiny_config(tied=False))
    path = write_state(state, tmp_path / "weights.pt")
    assert_same(load(path, backbone=base, steps=2, device="cpu"), lm)


def test_an_untied_head_cannot_be_left_out(tmp_path):
    state, _ = trained(config := tiny_config(tied=False))
    del state[CODI + "lm_head.weight"]
    write_state(state, write_base(tmp_path, config) / "model.safetensors")
    assert f"lacks the tensor {CODI}lm_head.weight" in refusal(tmp_path, steps=2)


@pytest.mark.parametrize("bos", [True, False])
def test_markers_and_bos(bos, file, tmp_path):
    model = load(file, backbone=write_base(tmp_path / "b", tiny_config(), bos), steps=2)
    assert model.prompt_ids(" a ") == (*[BOS] * bos, *model.tokens("a"), VOCABULARY + 1)
    assert model.format.closing == (VOCABULARY + 2,) and model.answer_ids("7")[-1] == END


def test_a_tokenizer_beside_the_weights_is_used_only_if_it_fits(base, file):
    (shipped := byte_tokenizer()).add_special_tokens({"pad_token": "[PAD]"})
    shipped.save_pretrained(file.parent)
    assert load(file, backbone=base, steps=2).tokens("[PAD]") == [VOCABULARY]
    file.with_name("tokenizer_config.json").unlink()
    word_tokenizer([QUESTION]).save(str(file.with_name("tokenizer.json")))
    model = load(file, backbone=base, steps=2)
    assert model.settings["tokenizer"] == base.name and len(model.tokens(QUESTION)) == len(QUESTION)


def test_alpha_is_assumed_aloud_or_given(base, tmp_path):
    state, lm = trained(tiny_config(), alpha=8)
    path = write_state(state, tmp_path / "pytorch_model.bin")
    guessed = load(path, backbone=base, steps=2).settings
    assert (guessed["lora_alpha"], guessed["lora_rank"]) == (32, 4) and "32" in guessed["assumed"]
    model = load(path, backbone=base, steps=2, lora_alpha=8, device="cpu")
    assert "lora_alpha" not in model.settings["assumed"] and model.trained_steps is None
    assert "taken to be codi's" in model.settings["assumed"]
    named = load(path, backbone=base, steps=2, lora_alpha=8, family="codi")
    assert "assumed" not in named.settings
    assert_same(model, lm)


def test_bfloat16_leaves_the_rotary_table_alone(base, file, codi, tmp_path):
    model = load(file, backbone=base, steps=2, dtype="bfloat16", device="cpu")
    save(model, tmp_path / "again")
    for lm in (model.lm, load(tmp_path / "again", dtype=torch.bfloat16, device="cpu").lm):
        assert {p.dtype for p in lm.parameters()} == {torch.bfloat16}
        exact = codi[1].get_base_model().model.rotary_emb.inv_freq
        assert torch.equal(lm.model.rotary_emb.inv_freq, exact)
    assert model.describe()["dtype"] == "bfloat16"
    full = load(file, backbone=base, steps=2, device="cpu").lm
    for rounded, weight in zip(model.lm.parameters(), full.parameters(), strict=True):
        assert (rounded - weight).abs().max() <= 2**-7 * weight.abs().max()


@pytest.mark.parametrize(
    "packing",
    [
        {"index": False},
        {"index": True},
        {"index": True, "pattern": "part{}.safetensors"},
        {"pattern": "pytorch_model-{:05}-of-{:05}.bin"},
    ],
)
def test_shards(packing, base, codi, tmp_path):
    write_shards(codi[0], tmp_path, 3, **packing)
    (tmp_path / "config.json").touch()
    assert_same(load(tmp_path, backbone=base, steps=2, device="cpu"), codi[1])
    shard = sorted(path for path in tmp_path.iterdir() if path.suffix != ".json")[1]
    if "-of-" in shard.name:
        assert_same(load(shard, backbone=base, steps=2, device="cpu"), codi[1])
    shard.unlink()
    assert f"lacks the shard {shard.name}" in refusal(tmp_path, backbone=base, steps=2)


def test_an_index_cannot_point_outside_its_folder(base, file, tmp_path):
    (folder := tmp_path / "other").mkdir()
    index = {"weight_map": {"a": "../run/pytorch_model.bin"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "lacks the shard" in refusal(folder, backbone=base, steps=2)


def test_reading_in_pieces_survives_remapping(tmp_path):
    table = torch.arange(9e6).view(-1, 1000)
    for name in ("a.bin", "a.safetensors"):
        weights = Weights([path := write_state({"a": table}, tmp_path / name)])
        assert torch.equal(torch.cat([piece for _, piece in weights.pieces("a")]), table)
        path.unlink()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_without_extension(zipped, base, tmp_path):
    state, lm = trained(tiny_config(), "coconut")
    torch.save(state, tmp_path / "checkpoint_28", _use_new_zipfile_serialization=zipped)
    torch.save({"lr": 1}, tmp_path / "training_args.bin")
    (tmp_path / "config.json").touch()
    assert_same(load(tmp_path, backbone=base, steps=2, device="cpu"), lm)
    assert "set backbone" in refusal(tmp_path, steps=2)
    shutil.copy(tmp_path / "checkpoint_28", tmp_path / "checkpoint_29")
    assert "checkpoint_28, checkpoint_29" in refusal(tmp_path, backbone=base, steps=2)


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_truncated_file(name, kept, base, codi, tmp_path):
    path = write_state(codi[0], tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert f"{name} is truncated" in refusal(path, backbone=base, steps=2)


def test_files_that_are_not_weights(base, file, codi):
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    assert "git lfs pull" in refusal(file, backbone=base, steps=2)
    torch.save(codi[1], file)
    assert "state_dict" in refusal(file, backbone=base, steps=2)
    torch.save({"fc.weight": torch.ones(2, 2)}, file)
    assert "scit.wrap" in refusal(file, backbone=base, steps=2)


def test_code_in_a_checkpoint_is_never_run(base, file, codi, tmp_path):
    mark = tmp_path / "ran"

    class Trap:
        def __reduce__(self):
            return Path.touch, (mark,)

    torch.save({**codi[0], "extra": Trap()}, file)
    assert "never runs code" in refusal(file, backbone=base, steps=2)
    folder = write_base(tmp_path / "custom", tiny_config())
    write_state(codi[0], folder / "model.safetensors")
    (folder / "custom.py").write_text(f"open({str(mark)!r}, 'w')")
    classes = {"AutoConfig": "custom.A", "AutoModelForCausalLM": "custom.B"}
    extras = {"auto_map": classes | {"AutoTokenizer": [None, "custom.C"]}}
    for name in ("config.json", "tokenizer_config.json"):
        values = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(values | extras | {"attn_implementation": "eager"}))
    assert load(folder, steps=2).lm.config._attn_implementation == "sdpa"
    assert not mark.exists()


@pytest.mark.parametrize(
    "layout, groups",
    [("codi", ["decoder", "pj_in", "pj_out", "dynamic_cls"]), ("coconut", ["expainable_llm"])],
)
def test_training_only_tensors_are_ignored_and_listed(layout, groups, base, tmp_path):
    state, lm = trained(tiny_config(), layout)
    state |= {f"{group}.model.embed_tokens.weight": torch.ones(5, 2) for group in groups}
    model = load(write_state(state, tmp_path / "a.bin"), backbone=base, steps=2, device="cpu")
    assert_same(model, lm)
    assert model.settings["ignored_tensors"].keys() - {"embedding"} == set(groups)


@pytest.mark.parametrize(
    "name",
    [
        *(QUERY + f"{part}.weight" for part in ("base_layer", "lora_A.default", "lora_B.default")),
        CODI + "model.norm.weight",
        "prj.ln.bias",
    ],
)
def test_a_missing_tensor_is_named(name, base, codi, file):
    write_state({key: tensor for key, tensor in codi[0].items() if key != name}, file)
    message = refusal(file, backbone=base, steps=2)
    assert "lacks the tensor" in message and name in message


def test_an_adapter_that_is_missing_whole_is_named(base, codi, file):
    write_state({key: t for key, t in codi[0].items() if not key.startswith(QUERY + "lora")}, file)
    assert QUERY + "lora_A" in refusal(file, backbone=base, steps=2)


@pytest.mark.parametrize(
    "name, tensor, problem",
    [
        ("gate.weight", torch.ones(2), "unknown"),
        ("expainable_llm.weight", torch.ones(2), "unknown"),
        (QUERY + "lora_magnitude_vector.default.weight", torch.ones(2), "DoRA"),
        (QUERY + "lora_B.default.weight", torch.ones(32, 5), "shape"),
        (CODI + "model.embed_tokens.weight", torch.ones(VOCABULARY, 16), "shape"),
        ("prj.1.bias", torch.ones(16, dtype=torch.int8), "unquantised"),
    ],
)
def test_an_unknown_or_misshapen_tensor_is_named(name, tensor, problem, base, codi, file):
    write_state(codi[0] | {name: tensor}, file)
    message = refusal(file, backbone=base, steps=2)
    assert problem in message and name in message


@pytest.mark.parametrize(
    "text, problem",
    [
        ('{"model_type": "mamba"}', "mamba"),
        ('{"model_type": "my_own"}', "no my_own architecture"),
        ('{"model_type": "llama", "quantization_config": {"bits": 4}}', "quantised"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "invalid"),
        ('{"model_type": "llama"}', "no tokenizer"),
        ('{"model_type": "lla', "not valid JSON"),
        ("{}", "set backbone"),
    ],
)
def test_a_bad_configuration(text, problem, file):
    file.with_name("config.json").write_text(text)
    assert problem in refusal(file, steps=2)


def test_a_configuration_that_transformers_cannot_build(file):
    write_base(file.parent, tiny_config().from_dict(tiny_config().to_dict(), hidden_act="SiLU."))
    assert "SiLU." in refusal(file, steps=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_saved_on_windows(encoding, file, codi):
    path = write_base(file.parent, tiny_config()) / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_same(load(file, steps=2, device="cpu"), codi[1])


@pytest.mark.parametrize(
    "options, problem",
    [
        ({"steps": None}, "set steps"),
        ({"steps": -1}, "whole number"),
        ({"steps": 2.5}, "whole number"),
        ({"lora_alpha": float("nan")}, "positive"),
        ({"dtype": "int8"}, "bfloat16"),
        ({"device": "abacus"}, "no device"),
        ({"device": "cuda:99"}, "no device"),
        ({"style": "scratchpad"}, "style does not apply"),
        ({"style": "poem"}, "answer_only"),
        ({"family": "mine"}, "codi-eos"),
        ({"latent": "soft"}, "latent does not apply"),
        ({"latent": "hard"}, "use text or soft"),
        ({"noise_seed": 0.5}, "whole number"),
        ({"stop": "soon"}, "Settled"),
        ({"revision": "main"}, "for Hub ids"),
        ({"backbone": "nothing"}, "backbone 'nothing'"),
    ],
)
def test_bad_arguments(options, problem, base, file):
    assert problem in refusal(file, **{"backbone": base, "steps": 2} | options)


def test_an_ordinary_model_has_two_styles_and_no_latents(tmp_path):
    trained(config := tiny_config(), "plain")[1].save_pretrained(write_base(tmp_path, config))
    direct, working = load(tmp_path), load(tmp_path, style="scratchpad")
    assert direct.steps == working.steps == 0
    assert direct.tokenizer.decode(direct.format.closing) == "The answer is:"
    assert (direct.format.parse, working.format.parse) == ("first", "last")
    assert working.format.max_tokens > 10 * direct.format.max_tokens
    for name, value in {"steps": 6, "lora_alpha": 8, "stop": Settled()}.items():
        assert f"{name} does not apply" in refusal(tmp_path, **{name: value})


def test_our_own_layout(own, base):
    model = load(own / "model.safetensors", steps=5, stop=Settled())
    assert (model.name, model.steps, model.trained_steps, model.stop) == ("own", 5, 3, Settled())
    assert model.describe()["steps_differ_from_training"]
    assert len({path.stat().st_mode for path in own.glob("[!.]*")}) == 1
    assert not load(own).describe()["steps_differ_from_training"]
    for name, value in {"backbone": base, "lora_alpha": 8, "style": "scratchpad"}.items():
        assert f"{name} does not apply" in refusal(own, **{name: value})


@pytest.mark.parametrize("name", locations.OWN_FILES)
def test_our_own_layout_with_a_file_cut_or_missing(name, own):
    (own / name).write_bytes((own / name).read_bytes()[:-40])
    assert "damaged" in refusal(own)
    (own / name).unlink()
    assert "own" in refusal(own)


@pytest.mark.parametrize("family, tied", [("gpt2", True), ("llama", False)])
def test_our_adapter_layout(family, tied, tmp_path):
    state, peft = trained(config := tiny_config(family, tied))
    public = trained(config, "plain")[1]
    body = {key.removeprefix(CODI).replace("base_layer.", ""): t for key, t in state.items()}
    public.load_state_dict({key: body[key][: len(t)] for key, t in public.state_dict().items()})
    public.save_pretrained(backbone := write_base(tmp_path / "public", config))
    model = load(write_state(state, tmp_path / "a.bin"), backbone=backbone, steps=2, device="cpu")
    lm = peft.get_base_model()
    layers = [name for name, module in lm.named_modules() if hasattr(module, "lora_A")]
    lora = {"alpha": 32, "backbone": str(backbone), "layers": layers}
    save(replace(model, lm=lm), tmp_path / "adapter", lora=lora)
    assert_same(load(tmp_path / "adapter", device="cpu"), peft)


def test_bundled_names_yield_to_local_paths(own, tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    shutil.copy(locations.data_path("releases.yaml"), data)
    shutil.copytree(own, data / "models" / "tiny-one")
    monkeypatch.setattr(locations, "data_path", data.joinpath)
    monkeypatch.chdir(tmp_path)
    assert load("tiny-one").steps == 3 and fingerprint("tiny-one") == fingerprint(own)
    assert "tiny-one, zen-E/CODI-gpt2" in refusal("tiny-two")
    assert "no local file" in refusal("runs/missing.bin")
    save(replace(load(own), steps=4), "tiny-one")
    assert load("tiny-one").steps == 4


def test_the_fingerprint_follows_what_loading_reads(file):
    folder = write_base(file.parent, tiny_config())
    seen = {fingerprint(folder)}
    (folder / "notes.txt").write_text("loss went down")
    assert {fingerprint(file), load(folder, steps=2).settings["checkpoint_hash"]} == seen
    for name in ("config.json", "tokenizer.json", file.name):
        (folder / name).write_bytes((folder / name).read_bytes() + b" ")
        seen.add(fingerprint(folder))
    assert len(seen) == 4


def test_fingerprints_import_no_heavy_library(own):
    code = (
        "import sys; from scit.locations import fingerprint; fingerprint(sys.argv[1]);"
        "assert not {'torch', 'transformers', 'pandas'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, own]).returncode == 0


def test_a_tokenizer_that_names_the_wrong_class_keeps_its_spaces(tmp_path):
    AutoModelForCausalLM.from_config(tiny_config()).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    named = {"tokenizer_class": "LlamaTokenizerFast", "eos_token": "</s>", "unk_token": None}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(named))
    assert load(tmp_path).tokens("Tom has 3.") == byte_tokenizer().encode("Tom has 3.")


def test_training_that_does_not_fit_is_one_line(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.Tensor, "backward", lambda *_, **__: torch.empty(2**60))
    assert main(["train", "tiny-loop", "--out", str(tmp_path / "run")]) == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith("scit: There is not enough memory")


def test_a_model_that_does_not_fit_is_refused_with_a_remedy(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("scit.checkpoints.building.free_memory", lambda device: -(2**50))
        with pytest.raises(InputError, match=r"needs 0\.0 GB.*set dtype to bfloat16"):
            load("tiny-chain")
    monkeypatch.setattr("scit.checkpoints.building.fill", lambda *_: torch.empty(2**60))
    with pytest.raises(InputError, match=r"not enough memory on cpu.*set dtype to bfloat16"):
        load("tiny-chain", device="cpu")
