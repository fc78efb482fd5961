"""Each loss, recomputed one problem at a time with transformers alone and no cache."""

import copy
import random
from dataclasses import replace

import pytest
import reference
import torch
import torch.nn.functional as F

from scit import Pair, Patch
from scit.models.scratch import scratch_model
from scit.pairs.tasks import get_task
from scit.training.objectives import losses

TASKS = [get_task(name) for name in ("balls", "three_hop", "balls")]
PROBLEMS = [task.sample(random.Random(seed), "train") for seed, task in enumerate(TASKS)]


def untrained(**options):
    torch.manual_seed(0)
    texts = [text for task in TASKS for text in task.texts()]
    return scratch_model(texts, layers=2, width=32, initializer_range=0.2, **options)


def with_latents(model, problem):
    """The embedded prompt and latents, and all T + 1 fed-back states."""
    x, states = reference.embed(model, model.prompt_ids(problem.prompt)), []
    for step in range(model.steps + 1):
        states.append(model.projection(model.lm.base_model(inputs_embeds=x)[0][:, -1:]))
        x = torch.cat([x, states[-1]], 1) if step < model.steps else x
    return x, states


def written(model, lm, x, text):
    """Each token's loss for `text` and the end token after `x`, and the states at the colon."""
    ids = [*model.tokens(text), model.format.end]
    x = torch.cat([x, reference.embed(model, ids[:-1])], 1)
    out = lm(inputs_embeds=x, output_hidden_states=True)
    loss = F.cross_entropy(out.logits[0, -len(ids) :], torch.tensor(ids), reduction="none")
    return loss, torch.stack(out.hidden_states)[:, 0, -2]


def student(model, problem, steps=()):
    x = torch.cat(
        [with_latents(model, problem)[0], reference.embed(model, model.format.closing)], 1
    )
    text = "".join(f"{step} ; " for step in steps) + f"{model.format.prefix} {problem.answer}"
    return written(model, model.lm, x, text)


def teacher(model, problem):
    text = "".join(f"{step} ; " for step in problem.steps[:-1]) + f"The answer is: {problem.answer}"
    return written(model, model.lm, reference.embed(model, model.tokens(problem.prompt)), text)


def codi_by_hand(model):
    (student_losses, ours), (teacher_losses, goal) = (
        zip(*(part(model, problem) for problem in PROBLEMS), strict=True)
        for part in (student, teacher)
    )
    layers = zip(torch.stack(ours, 1), torch.stack(goal, 1).detach(), strict=True)
    return {
        "answer": torch.cat(student_losses).mean(),
        "teacher": torch.cat(teacher_losses).mean(),
        "distill": torch.stack([F.smooth_l1_loss(s, t) / t.std() for s, t in layers]).mean(),
    }


def assert_same_loss_and_gradient(model, ours, by_hand):
    torch.testing.assert_close(ours, by_hand, atol=1e-4, rtol=1e-4)
    weights = [*model.lm.parameters(), *model.projection.parameters()]
    gradients = [torch.autograd.grad(sum(terms.values()), weights) for terms in (ours, by_hand)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_codi(architecture):
    model = untrained(steps=3, architecture=architecture)
    assert_same_loss_and_gradient(model, losses(model, PROBLEMS, "codi"), codi_by_hand(model))


@pytest.mark.parametrize("steps", [1, 4])  # a surplus step joins the last slot; slots stay empty
def test_simcot(steps):
    model = untrained(steps=steps)
    decoder, slots = copy.deepcopy(model.lm), {}
    for problem in PROBLEMS:
        states = with_latents(model, problem)[1]
        texts = [*problem.steps[:steps], " ; ".join(problem.steps[steps:])]
        for slot, text in enumerate(filter(None, texts)):
            slots.setdefault(slot, []).append(written(model, decoder, states[slot], text)[0])
    by_hand = torch.stack([torch.cat(slot).mean() for slot in slots.values()]).mean()
    ours = losses(model, PROBLEMS, "simcot", decoder=decoder)
    assert_same_loss_and_gradient(model, ours, codi_by_hand(model) | {"decoder": by_hand})


@pytest.mark.parametrize("latents, replaced", [(0, 0), (2, 1), (4, None)])
def test_coconut(latents, replaced):
    model = untrained(style="coconut", steps=latents)
    left = [() if replaced is None else problem.steps[replaced:] for problem in PROBLEMS]
    each = [student(model, *both)[0] for both in zip(PROBLEMS, left, strict=True)]
    ours = losses(model, PROBLEMS, "coconut", replaced=replaced)
    assert_same_loss_and_gradient(model, ours, {"answer": torch.cat(each).mean()})


def test_the_interchange_loss_wants_the_sources_answer_from_the_carrier_only():
    model, (first, _, second) = untrained(steps=3), PROBLEMS
    assert first.answer != second.answer
    carrier, inactive = Patch(component="v", layers=[1]), Patch(segment="prompt", hidden=True)
    pairs = [
        Pair(a.prompt, b.prompt, {"counterfactual": b.answer, "recipient": a.answer})
        for a, b in ((first, second), (second, first))
    ]
    logp = reference.scores(model, pairs, [carrier, inactive]).mean(1) / 2  # answer and end token
    lessons = [(carrier, 1.0), (inactive, 0.0)]
    ours = losses(model, [first, second], "codi", lessons=lessons)["interchange"]
    assert ours.item() == pytest.approx(-(logp[0, 0] + logp[1, 1]).item() / 2, abs=1e-4)


def test_a_problem_without_steps_teaches_the_decoder_nothing():
    model, bare = untrained(steps=2), [replace(problem, steps=()) for problem in PROBLEMS]
    assert losses(model, bare, "simcot", decoder=copy.deepcopy(model.lm))["decoder"] == 0


def test_the_interchange_loss_pairs_unequal_stops():
    model, (first, _, second), carrier = untrained(steps=2), PROBLEMS, Patch(hidden=True)
    longer, logp = replace(model, steps=4), []
    for own, other in ((first, second), (second, first)):
        signature = reference.clean(model, own.prompt)[0][0]

        def stop(latents, signature=signature):  # the recipient after 2 latents, the source after 4
            return torch.tensor(latents.shape[1] == 2 and torch.equal(latents[:, :1], signature))

        pair = Pair(
            own.prompt, other.prompt, {"counterfactual": other.answer, "recipient": own.answer}
        )
        logp.append(reference.scores(replace(longer, stop=stop), [pair], [carrier])[0, 0, 0] / 2)
    ours = losses(model, [first, second], "codi", lessons=[(carrier, 1.0)], source_steps=4)
    assert ours["interchange"].item() == pytest.approx(-sum(logp).item() / 2, abs=1e-4)
