"""Latent steps, and the text around them."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import test_engine
import torch
from standins import SMOL
from tiny_checkpoints import BOS, END, QUESTION, byte_tokenizer, tiny_config, trained
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import nn
from transformers import AutoTokenizer

from scit.basics import InputError
from scit.checkpoints import load
from scit.checkpoints.folders import save
from scit.checkpoints.wrapping import wrap
from scit.engine import Engine
from scit.models.scratch import scratch_model
from scit.models.steps import Gaussian, OnToken, Pause, PerProblem, Soft, Step, Written
from scit.models.text import Encoder, Format
from scit.pairs import Pair
from scit.pairs.tasks import get_task
from scit.patching import Patch
from scit.training.objectives import losses

OTHER = "What is 11 plus 5?"


class Shaky(nn.Module):
    def forward(self, hidden):
        return hidden + torch.randn_like(hidden)


@pytest.fixture(scope="module")
def tiny():
    torch.manual_seed(0)
    return scratch_model([QUESTION], layers=2, width=16, steps=4)


@pytest.fixture(scope="module")
def lm():
    return trained(tiny_config(), "plain")[1]


@pytest.mark.parametrize("step", [Gaussian(16, 8), Shaky()])
def test_a_sampled_step_repeats_and_a_self_patch_changes_nothing(step, tiny):
    model = replace(tiny, projection=step)
    pairs = [
        Pair(text, text, {"counterfactual": "16", "recipient": "19"}) for text in (QUESTION, OTHER)
    ]
    patches = [Patch(segment=None), Patch(step=2, segment="full", hidden=True)]

    def scores(model, **options):
        table = Engine(model, **options).interchange(pairs, patches)
        return table.sort_values("pair")["logp_recipient"].to_numpy().reshape(2, 2)

    state, found = torch.get_rng_state(), scores(model)
    assert found[:, 0] == pytest.approx(found[:, 1], abs=1e-5)
    assert scores(model, batch_size=1) == pytest.approx(found, abs=1e-5)
    assert abs(scores(replace(model, seed=1)) - found).min() > 1e-4
    assert torch.equal(torch.get_rng_state(), state)


class Remembering(nn.Module):
    last = 0

    def forward(self, hidden):
        self.last = hidden + 0.1 * self.last
        return self.last


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, hidden):
        return self.function(hidden)


@pytest.mark.parametrize(
    "change",
    [
        {"projection": Remembering()},
        {"projection": Calling(lambda x: x + 0.01 * x.mean(0))},
        {"projection": Calling(lambda x: x + np.random.default_rng().normal())},
        {"projection": Calling(lambda x: x + torch.arange(len(x))[:, None])},
        {"stop": lambda latents: torch.arange(len(latents)) < len(latents) / 2},
    ],
)
def test_a_step_or_stop_that_depends_on_the_batch_or_on_earlier_calls_is_refused(change, tiny):
    with pytest.raises(InputError, match="each row by itself"):
        Engine(replace(tiny, **change)).answer([QUESTION])


def test_the_gaussian_head_has_the_mean_and_deviation_that_it_predicts(tiny):
    step, hidden = Gaussian(16, 8, scale=0.1, temperature=0.5), torch.randn(16).expand(2000, 16)
    with torch.no_grad():
        samples = replace(tiny, projection=step).think(hidden, 1, list(map(str, range(2000))))
        features = step.fc(hidden)
        standard = (samples / 0.1 - step.mean(features)) / (0.5 * step.log_std(features).exp())
    assert standard.mean(0).abs().max() < 0.1 and (standard.std(0) - 1).abs().max() < 0.1


def test_rows_at_different_steps_and_in_several_branches(tiny):
    model, hidden = replace(tiny, projection=Gaussian(16, 8)), torch.randn(3, 2, 16)
    together = model.think(hidden, torch.tensor([1, 3]), [QUESTION, OTHER])
    assert torch.allclose(together[2, 1], model.think(hidden[2, 1:], 3, [OTHER])[0], atol=1e-6)


@pytest.mark.parametrize(
    "step", [Pause(16), Pause(16, 4), Soft(3, 2.0), Written(0.7), Gaussian(16, 8, 0.1)]
)
def test_every_step_is_saved(step, tiny, tmp_path):
    model, hidden = replace(tiny, projection=step, stop=OnToken((5,), 1.0)), torch.randn(1, 16)
    save(model, tmp_path)
    again = load(tmp_path, device="cpu")
    assert torch.equal(again.think(hidden, 2, [QUESTION]), model.think(hidden, 2, [QUESTION]))
    assert again.stop == model.stop and again.describe()["latent"] == model.describe()["latent"]


def test_wiring_that_cannot_work_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match="pause vectors for 3 steps"):
        replace(tiny, projection=Pause(16, 3))
    for stop, problem in [
        (PerProblem(lambda _: 0), "from 1"),
        (lambda h: h.sum(), "True or False"),
    ]:
        with pytest.raises(InputError, match=problem):
            Engine(replace(tiny, stop=stop)).answer([QUESTION])
    with pytest.raises(InputError, match="cannot be saved"):
        save(
            replace(
                tiny, projection=nn.Sequential(*tiny.projection[:2], nn.ReLU(), nn.Linear(16, 16))
            ),
            tmp_path,
        )


def test_a_prompt_has_one_start_token(lm):
    model = wrap(lm, tokenizer := byte_tokenizer(bos=True), steps=1, closing=END)
    assert model.prompt_ids("<s>Hi") == model.prompt_ids("Hi") == tuple(tokenizer("Hi").input_ids)
    assert model.token_span("<s>Hi", (4, 5)) == model.token_span("Hi", (1, 2)) == range(2, 3)


@pytest.mark.parametrize("scheme", ["legacy", "first", "always"])
def test_an_answer_is_tokenized_as_it_is_after_its_prefix(scheme):
    tokenizer = Tokenizer(
        models.BPE({c: i for i, c in enumerate(["▁", *"aA:19\n", "▁A"])}, [("▁", "A")])
    )
    if scheme == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    encoder = Encoder(tokenizer, Format((), (0,), 0))
    for parts in (["A:", " 19"], ["A:", " A"], ["9", "\nA", " A:", " 1"]):
        assert sum(map(encoder.tokens, parts), []) == tokenizer.encode("".join(parts)).ids


TEMPLATE = (
    "{{ bos_token }}{{ strftime_now('%Y') }}{% for m in messages %}[{{ m.role }}] "
    "{{ m.content | trim }}<turn>\n{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def test_a_template_with_a_start_token_a_date_and_its_own_end_of_turn(lm):
    tokenizer = byte_tokenizer(bos=True)
    assert wrap(lm, tokenizer, latent="soft").prompt_ids("a") == tuple(tokenizer("a\n").input_ids)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    tokenizer.chat_template, turn = TEMPLATE, len(tokenizer) - 1
    model = wrap(trained(tiny_config(), "coconut")[1], tokenizer, latent="soft", steps=3)
    question = "  user 7 plus  12? "
    ids, span = model.prompt_ids(question), model.token_span(question, (15, 17))
    assert tokenizer.decode(ids) == "<s>2024[user] user 7 plus  12?<turn>\n[assistant]"
    assert ids.count(BOS) == 1 and model.prompt_ids("<s>" + question) == ids
    assert tokenizer.decode(ids[span.start : span.stop]) == "12"
    assert model.stop == OnToken((turn, END))
    tokenizer.chat_template = "{{ raise_exception('No.') }}"
    with pytest.raises(InputError, match="chat template fails"):
        wrap(lm, tokenizer, latent="soft")


@torch.no_grad()
def soft_by_hand(lm, tokenizer, question, steps, candidate):
    """The latent count, a candidate's score and the first greedy token, on transformers alone."""
    turn = [{"role": "user", "content": question}]
    ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    out, embed, count = lm(ids["input_ids"], logits_to_keep=1), lm.get_input_embeddings(), 0
    while count < steps and out.logits[0, -1].argmax() != tokenizer.eos_token_id:
        logits, top = out.logits[0, -1].topk(10)
        latent = (logits / 0.6).softmax(-1) @ embed(top)
        out, count = lm(inputs_embeds=latent[None, None], cache=out.past_key_values), count + 1
    cue = tokenizer("\nThe final answer is").input_ids
    after = tokenizer(f"\nThe final answer is {candidate}.").input_ids
    logits = lm(torch.tensor([after]), cache=out.past_key_values).logits[0, len(cue) - 1 : -1]
    score = logits.log_softmax(-1)[range(len(logits)), after[len(cue) :]].sum().item()
    return count, score, tokenizer.decode(logits[0].argmax())


def test_a_real_instruct_model_thinks_as_a_plain_loop_does():
    model, tokenizer = (
        load(SMOL, latent="soft", steps=10, device="cpu"),
        AutoTokenizer.from_pretrained(SMOL),
    )
    questions = ["What is the capital of France?", "Tom has 31 apples and buys 4. How many now?"]
    counts, scores, texts = zip(
        *(soft_by_hand(model.lm, tokenizer, q, 10, "35") for q in questions), strict=True
    )
    assert counts[0] < counts[1] == 10
    engine = Engine(replace(model, format=replace(model.format, max_tokens=1)))
    pairs = [Pair(text, text, {"counterfactual": "9", "recipient": "35"}) for text in questions]
    found = engine.interchange(pairs, [Patch(segment=None)]).sort_values("pair")
    assert list(found["logp_recipient"]) == pytest.approx(scores, abs=2e-3)
    assert engine.answer(questions) == list(texts)
    span = model.token_span(questions[1], (8, 10))
    assert tokenizer.decode(model.prompt_ids(questions[1])[span.start : span.stop]) == "31"
    assert "soft" in json.dumps(model.describe())


def test_stops_of_ones_own_are_told_apart_and_mark_the_model_as_changed():
    stock = load("tiny-natural")
    four, again, five = (
        replace(stock, stop=PerProblem(lambda _, count=count: count)).describe()
        for count in (4, 4, 5)
    )
    assert four == again and four["stop"] != five["stop"] and "0x" not in four["stop"]
    assert "changed_from" in four and "changed_from" not in stock.describe()


class LookingBack(Step):
    """The hidden state, with each earlier latent added at a weight of its own."""

    def forward(self, hidden, at):
        weights = torch.linspace(-0.7, 0.9, 8)[: at.step - 1, None]
        return hidden + (weights * at.latents).sum(1)


@pytest.mark.parametrize("stop", [None, PerProblem(lambda question: 2 + len(question) % 3)])
def test_a_step_sees_the_latents_that_were_fed_under_any_patch(stop):
    model = replace(test_engine.tiny("llama"), projection=LookingBack(), stop=stop)
    rng = random.Random(0)
    patches = [Patch(step=1, hidden=True), Patch(step=2, segment=None, hidden=True)]
    patches += [test_engine.random_patch(rng, model) for _ in range(10)]
    test_engine.assert_matches_reference(model, test_engine.PAIRS[:3], patches)


def test_training_takes_the_gradient_through_earlier_latents():
    class FirstOnly(Step):
        """Makes every later latent from the first, with a weight that only the first has."""

        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(0.5))

        def forward(self, hidden, at):
            return hidden * self.scale if at.step == 1 else at.latents[:, 0].roll(at.step, -1)

    model = replace(test_engine.copied("llama"), projection=FirstOnly())
    problem = get_task("balls").sample(random.Random(0))
    [found] = torch.autograd.grad(
        losses(model, [problem], "answer")["answer"], model.projection.scale
    )

    embed, answer = model.lm.get_input_embeddings(), model.answer_ids(problem.answer)
    prompt = embed(torch.tensor(model.prompt_ids(problem.prompt)))
    first = model.lm.model(inputs_embeds=prompt[None]).last_hidden_state[0, -1:]
    first = first * model.projection.scale
    after = torch.tensor(model.lead_ids() + answer)
    inputs = torch.cat([prompt, first, *(first.roll(step, -1) for step in (2, 3, 4)), embed(after)])
    logits = model.lm(inputs_embeds=inputs[None]).logits[0, -len(after) : -1]
    loss = nn.functional.cross_entropy(logits, after[1:])
    [expected] = torch.autograd.grad(loss, model.projection.scale)
    assert abs(expected) > 1e-3 and found == pytest.approx(expected.item(), rel=1e-3)
