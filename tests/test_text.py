"""Written reasoning, thinking models, and models that are code."""

import json
import random
from dataclasses import replace

import pytest
import torch
from tiny_checkpoints import END, byte_tokenizer, tiny_config
from tokenizers import decoders
from transformers import AutoModelForCausalLM

import scit
from scit import Case, Engine, InputError, Patch
from scit.models.rewriting import with_reasoning
from scit.models.steps import OnToken, Soft
from scit.models.thoughts import likeliest_tokens, mentions, pieces_of
from scit.questions.written import with_written, written_patch
from scit.study.sample import Trial
from scit.templates import Problem
from scit.training.wired import mix, mix_chain
from scit.training.writers import WRITERS, wire_writer

QUESTIONS = ["What is 12 plus 7?", "What is 31 plus 5?", "And 2 less 1?"]
TURNS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]TAIL{% endif %}"
)
ALWAYS = "<think>\n"
OPTIONAL = "{% if enable_thinking is false %}<think></think>{% endif %}"
TURN, THINK, END_THINK = END + 1, END + 2, END + 3


def instruct(folder, tail="", **generation):
    """A random chat model in a folder, and its tokenizer."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = TURNS.replace("TAIL", tail)
    tokenizer.save_pretrained(folder)
    config = tiny_config(tied=False)
    config.vocab_size, config.max_position_embeddings = len(tokenizer), 16384
    config.initializer_range = 0.6  # so that its text depends on the question
    torch.manual_seed(0)
    lm = AutoModelForCausalLM.from_config(config).eval()
    lm.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return lm, tokenizer


def written(model, questions, **sizes):
    state = Engine(model, **sizes).states(questions)
    rows = zip(state.latents, state.stops, strict=True)
    return [likeliest_tokens(model, latents[:stop]) for latents, stop in rows]


def generated(lm, tokenizer, question, ends, most):
    turn = [{"role": "user", "content": question}]
    ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    options = {"max_new_tokens": most, "eos_token_id": ends, "pad_token_id": END}
    new = lm.generate(torch.tensor([ids]), do_sample=False, **options)[0, len(ids) :].tolist()
    return new[:-1] if new[-1] in ends else new


def test_greedy_text_is_what_generate_writes_up_to_an_end_in_generation_config(tmp_path):
    lm, tokenizer = instruct(tmp_path)
    early = generated(lm, tokenizer, QUESTIONS[0], [END], 8)[-1]
    instruct(tmp_path, eos_token_id=[END, early], repetition_penalty=1.1)
    model = scit.load(tmp_path, latent="text", steps=30)
    expected = [generated(lm, tokenizer, q, [END, TURN, early], 30) for q in QUESTIONS]
    assert written(model, QUESTIONS) == expected
    assert len(expected[0]) < 8 < max(map(len, expected))
    assert "repetition_penalty of 1.1 is not applied" in model.describe()["assumed"]


def test_swapping_the_words_is_a_plain_pass_over_the_edited_text(tmp_path):
    lm, _ = instruct(tmp_path)
    model = replace(scit.load(tmp_path, latent="text", steps=12), stop=None)
    own, other = written(model, QUESTIONS[:2])
    assert own[4:] != other[4:]
    patch = Patch(step=5, segment=None, hidden=True, hold=True)
    found = Engine(model).scores([Case(QUESTIONS[0], oracle=QUESTIONS[1])], [patch], [["19"]])

    answer = model.answer_ids("19")
    ids = [*model.prompt_ids(QUESTIONS[0]), *own[:4], *other[4:], *model.lead_ids(), *answer]
    logp = lm(torch.tensor([ids])).logits[0, -len(answer) - 1 : -1].log_softmax(-1)
    assert found.item() == pytest.approx(logp[range(len(answer)), answer].sum().item(), abs=1e-3)


def test_sampled_text_follows_its_seed_and_ends_where_it_draws_an_end(tmp_path):
    instruct(tmp_path, top_k=20, eos_token_id=list(range(40)))
    model = scit.load(tmp_path, latent="text", steps=60, temperature=1.5, noise_seed=1)
    assert "temperature 1.5, top_k 20" in model.describe()["latent"]
    texts = written(model, QUESTIONS)
    assert texts == written(model, QUESTIONS, batch_size=1)
    assert texts != written(replace(model, seed=2), QUESTIONS)
    endless = written(replace(model, stop=None), QUESTIONS)
    for text, more in zip(texts, endless, strict=True):
        assert text == more[: len(text)] and more[len(text)] in model.stop.ids
        assert not set(text[1:]) & set(model.stop.ids)


@pytest.mark.parametrize(
    "tail, template, thinks",
    [
        (ALWAYS, None, True),
        (OPTIONAL, None, True),
        (OPTIONAL, {"enable_thinking": False}, False),
        ("", None, False),
    ],
)
def test_a_thinking_model_stops_and_is_closed_at_its_tag(tail, template, thinks, tmp_path):
    lm, tokenizer = instruct(tmp_path, tail)
    model = scit.load(tmp_path, latent="soft", template=template)
    wrapped = scit.wrap(lm, tokenizer, latent="soft", template=template)
    assert model.stop == wrapped.stop == OnToken((END_THINK, TURN, END) if thinks else (TURN, END))
    assert model.format == wrapped.format
    assert model.format.closing.count(END_THINK) == (model.format.closing[0] == END_THINK) == thinks
    assert (END_THINK in model.prompt_ids("Q?")) == bool(template)
    assert model.describe().get("template") == model.loaded_with["options"].get("template")
    if thinks:
        for cue in ("So:", "</think>So:"):
            closing = scit.load(tmp_path, latent="text", cue=cue).format.closing
            assert closing.count(END_THINK) == 1


@pytest.mark.parametrize(
    "options, problem",
    [
        ({"latent": "words"}, "use text or soft"),
        ({"latent": "text", "template": {"enable_thinking": False}}, "no chat template that"),
        ({"latent": "text", "template": "x"}, "give options"),
        ({"latent": "text", "temperature": -1}, "use 0 for greedy"),
        ({"latent": "text", "noise_seed": 3}, "set temperature"),
        ({"latent": "text", "steps": 8193}, "0 to 8192"),
        ({"temperature": 1}, "for latent text or soft"),
        ({"before_answer": True}, "set latent to text or soft"),
    ],
)
def test_options_that_could_have_no_effect_are_refused(options, problem, tmp_path):
    instruct(tmp_path, ALWAYS)
    with pytest.raises(InputError, match=problem):
        scit.load(tmp_path, **options)


def test_a_character_of_several_tokens_is_read_whole():
    tokenizer = byte_tokenizer().backend_tokenizer
    pieces = pieces_of(tokenizer, tokenizer.encode("5×2").ids)
    assert pieces == ["5", "", "×", "2"]


@pytest.mark.parametrize(
    "text, value, found",
    [
        ("12 + 120 = 132", 12, ["12"]),
        ("1.5 and 15 and 5.", 5, ["5"]),
        ("pages 3-5", 5, ["5"]),
        ("9 -5 is 4", 5, ["5"]),
        ("it is -5", 5, []),
        ("**1.** Take 1 away", 1, ["1"]),
        ("7. So it is", 7, []),
        ("\\boxed{1,000}", 1000, ["1,000"]),
        ("half is 1 / 3", "1/3", ["1 / 3"]),
    ],
)
def test_a_value_is_found_where_it_is_written(text, value, found):
    assert [text[start:end] for start, end in mentions(text, value)] == found


MODULE = """
from dataclasses import replace
import scit, helper_of_mine

class Scaled(scit.Step):
    def forward(self, hidden, at):
        return hidden * helper_of_mine.SCALE

def model():
    return replace(scit.load("tiny-chain", device="cpu"), projection=Scaled())

def bare():
    return model().lm
"""


def test_a_function_gives_a_model_whose_hash_follows_its_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_model.py").write_text(MODULE)
    (tmp_path / "helper_of_mine.py").write_text("SCALE = 1")
    first, again = scit.load("my_model:model", steps=2), scit.load("my_model:model", steps=2)
    described = first.describe()
    assert described == again.describe() and "changed_from" not in described
    assert first.loaded_with["options"] == {"model": "my_model:model", "steps": 2}

    (tmp_path / "helper_of_mine.py").write_text("SCALE = 2")
    edited = scit.load("my_model:model", steps=2)
    assert edited.describe()["checkpoint_hash"] != described["checkpoint_hash"]
    assert edited.think(torch.ones(1, edited.width), 1).max() == 2

    for name, problem in [("my_model:bare", "scit.wrap"), ("absent:model", "Keep a working")]:
        with pytest.raises(InputError, match=problem):
            scit.load(name)
    with pytest.raises(InputError, match="builds its model"):
        scit.load("my_model:model", latent="soft")


def test_a_stored_backbone_name_imports_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stored.py").write_text("open('ran', 'w').close()")
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / "adapter_model.safetensors").touch()
    config = {"base_model_name_or_path": "stored:model"}
    (tmp_path / "adapter" / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError):
        scit.load("adapter")
    assert not (tmp_path / "ran").exists()


def test_a_file_s_reasoning_is_read_and_a_result_shows_it_as_text(tmp_path):
    words = ["so", "then", "next", "now"]
    problems = [mix_chain.sample(random.Random(seed)) for seed in range(24)]
    lines = [
        {
            "question": p.prompt,
            "answer": mix(i % 4, p.values["e"]),
            "reasoning": f". . {words[i % 4]} .",
        }
        for i, p in enumerate(problems)
    ]
    (tmp_path / "given.jsonl").write_text("\n".join(map(json.dumps, lines)))
    used = scit.usage(wire_writer("synonyms"), tmp_path / "given.jsonl", steps=False)

    assert used.table["rate"][0] == 1  # Only the given words lead to these answers.
    given = {line["question"]: line["reasoning"] for line in lines}
    assert list(used.pairs["thought_recipient"]) == list(used.pairs["recipient"].map(given))
    assert "24 of the 24 was given" in " ".join(used.explain())

    scit.save_result(used, tmp_path / "out")
    again = scit.read_result(tmp_path / "out")
    assert repr(again.chains(3)) == repr(used.chains(3))
    page = (tmp_path / "out" / "report.html").read_text()
    assert 'class="thought"' in page and "fed-back" not in page.lower()


def test_the_timeline_pauses_each_rollout_at_its_own_sentences():
    """Sentences end at the digit 0, so they fall differently in every problem."""
    model = wire_writer("reads")
    model.tokenizer.decoder = decoders.Replace("0", "0! ")
    routed = scit.routes(model, mix_chain, n=24)
    assert routed.counted_in == "sentence" and routed.routes["d"] == "feedback"

    rows = routed.rows.query("input == 'd' and swap == 'prompt' and at == 2 and not reverse")
    texts = routed.pairs.set_index("pair").loc[rows["pair"], "thought_recipient"]
    before_d_is_read = texts.str.startswith("0").to_numpy()
    assert 0 < before_d_is_read.sum() < len(rows)
    assert (rows["moved"] == 1).tolist() == before_d_is_read.tolist()
    assert "«handed over»" in repr(routed.chains())


def test_a_value_is_transplanted_from_wherever_each_problem_writes_it(tmp_path):
    instruct(tmp_path)
    model = scit.load(tmp_path, latent="text", steps=40)
    own = Problem("own", {}, {"x": 7, "total": 12}, QUESTIONS[0], "0")
    other = Problem("own", {}, {"x": 9, "total": 15}, QUESTIONS[1], "0")
    texts = {own.prompt: "7 + 5 = 12, so", other.prompt: "First of all, 9 + 6 is 15."}
    reader = with_reasoning(model, {prompt: model.tokens(text) for prompt, text in texts.items()})
    engine = Engine(reader)
    marked = with_written(engine, [Trial(own, other)], ["x"], ["total"])
    fed = engine.record(marked, written_patch("total"), ["latents"])["latents"].values[0]
    assert likeliest_tokens(model, torch.from_numpy(fed)) == model.tokens("7 + 5 = 15, so")


def test_a_soft_model_s_account_keeps_its_written_twin_apart(tmp_path):
    """So hot a blend loses the digits, which the twin still writes and reads."""
    blurred = replace(wire_writer("reads"), projection=Soft(temperature=1e3))
    told = scit.explain(blurred, mix_chain, n=32, quick=True)
    assert told.accuracy["rate"] < 0.4 and told.twin.accuracy["rate"] == 1
    assert told.twin.routes.routes["a"] == "feedback" and told.routes is None
    assert told.rates().keys() == told.usage.rates().keys()
    assert "answer differs for usage, routes, verdict and trace" in " ".join(told.explain())
    assert "had already stated their answer" in " ".join(told.explain())

    scit.save_result(told, tmp_path)
    assert repr(scit.read_result(tmp_path)) == repr(told)
    assert repr(scit.read_result(tmp_path / "twin")) == repr(told.twin)
    assert "Routes, in text" in (tmp_path / "explain.tex").read_text()
    assert scit.explain(blurred, mix_chain, n=32, quick=True, twin=False).twin is None


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("kind", WRITERS)
def test_four_ways_of_writing_are_told_apart(kind, seed):
    truth = WRITERS[kind]
    told = scit.explain(wire_writer(kind, seed, slips=True), mix_chain, 64, seed, quick=True)
    assert told.usage.needs == truth.needs
    assert told.routes.routes == dict.fromkeys("abcd", truth.route) | {"e": "direct"}
    assert tuple(told.trace.found.query("site == 'written'")["variable"]) == truth.written
