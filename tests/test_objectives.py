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
from scit.models.steps import Pause
from scit.pairs.tasks import get_task
from scit.training.objectives import StepHead, Taught, losses, step_result

TASKS = [get_task(name) for name in ("balls", "chain", "balls")]
PROBLEMS = [task.sample(random.Random(seed), "train") for seed, task in enumerate(TASKS)]


def untrained(**options):
    torch.manual_seed(0)
    texts = [text for task in TASKS for text in task.texts()]
    return scratch_model(texts, layers=2, width=32, initializer_range=0.2, **options)


def embed(model, ids):
    return model.lm.get_input_embeddings()(torch.tensor([ids], dtype=torch.long))


def with_latents(model, problem):
    """The embedded prompt and latents, and all T + 1 fed-back states."""
    x, states = embed(model, model.prompt_ids(problem.prompt)), []
    for step in range(model.steps + 1):
        states.append(model.projection(model.lm.base_model(inputs_embeds=x)[0][:, -1:]))
        x = torch.cat([x, states[-1]], 1) if step < model.steps else x
    return x, states


def written(model, lm, x, text):
    """Each token's loss for `text` and the end token after `x`, and the states at the colon."""
    ids = [*model.tokens(text), model.format.end]
    x = torch.cat([x, embed(model, ids[:-1])], 1)
    out = lm(inputs_embeds=x, output_hidden_states=True)
    loss = F.cross_entropy(out.logits[0, -len(ids) :], torch.tensor(ids), reduction="none")
    return loss, torch.stack(out.hidden_states)[:, 0, -2]


def student(model, problem, steps=()):
    x = torch.cat([with_latents(model, problem)[0], embed(model, model.format.closing)], 1)
    text = "".join(f"{step} ; " for step in steps) + f"{model.format.prefix} {problem.answer}"
    return written(model, model.lm, x, text)


def teacher(model, problem):
    text = "".join(f"{step} ; " for step in problem.steps[:-1]) + f"The answer is: {problem.answer}"
    return written(model, model.lm, embed(model, model.tokens(problem.prompt)), text)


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
        states, taught = with_latents(model, problem)[1], problem.steps[:-1]
        texts = [*taught[:steps], " ; ".join(taught[steps:])]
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
    lessons = [Taught(carrier, 1.0), Taught(inactive, 0.0)]
    ours = losses(model, [first, second], "codi", lessons=lessons)["interchange"]
    assert ours.item() == pytest.approx(-(logp[0, 0] + logp[1, 1]).item() / 2, abs=1e-4)


def test_a_problem_without_steps_teaches_the_decoder_nothing():
    model, bare = untrained(steps=2), [replace(problem, steps=()) for problem in PROBLEMS]
    assert losses(model, bare, "simcot", decoder=copy.deepcopy(model.lm))["decoder"] == 0


def test_the_interchange_loss_pairs_unequal_stops():
    model, (first, _, second), carrier = untrained(steps=2), PROBLEMS, Patch(hidden=True)
    longer, logp = replace(model, steps=4), []
    for own, other in ((first, second), (second, first)):
        signature = with_latents(model, own)[1][0]

        def stop(latents, signature=signature):  # the recipient after 2 latents, the source after 4
            ours = latents[:, :1].allclose(signature, atol=1e-4)
            return torch.tensor([latents.shape[1] == 2 and ours])

        pair = Pair(
            own.prompt, other.prompt, {"counterfactual": other.answer, "recipient": own.answer}
        )
        logp.append(reference.scores(replace(longer, stop=stop), [pair], [carrier])[0, 0, 0] / 2)
    ours = losses(model, [first, second], "codi", lessons=[Taught(carrier, 1.0)], source_steps=4)
    assert ours["interchange"].item() == pytest.approx(-sum(logp).item() / 2, abs=1e-4)


def test_the_decoder_is_never_taught_the_last_step():
    model = untrained(steps=4)
    decoder = copy.deepcopy(model.lm)
    other = [replace(p, steps=(*p.steps[:-1], "1 + 1 = 2")) for p in PROBLEMS]
    first, second = (losses(model, x, "simcot", decoder=decoder) for x in (PROBLEMS, other))
    assert first["decoder"] == second["decoder"] > 0


@pytest.mark.parametrize("steps", [3, 6])  # the chain has four steps, and the sums have two
def test_the_step_head_reads_result_k_from_latent_k(steps):
    model, each = untrained(steps=steps), []
    head = StepHead(model.width, PROBLEMS, last_step=True)
    for problem, names in zip(PROBLEMS, ["P", "v1 v2 v3", "P"], strict=True):
        results = [str(problem.values[name]) for name in [*names.split(), "answer"]]
        for result, state in zip(results[:steps], with_latents(model, problem)[1], strict=False):
            each.append(-head(state[0, 0]).log_softmax(0)[head.classes[result]])
    answer = torch.cat([student(model, problem)[0] for problem in PROBLEMS]).mean()
    by_hand = {"answer": answer, "step": torch.stack(each).mean()}
    assert_same_loss_and_gradient(model, losses(model, PROBLEMS, "answer", head=head), by_hand)


def test_a_steps_result():
    steps = ["48/2=24", "<<3*1.5=4.5>>", "7 + 3 = 10", "I to F", "Every wumpus is a yumpus."]
    assert list(map(step_result, steps)) == ["24", "4.5", "10", "F", "yumpus"]


@pytest.mark.parametrize("count", [1, 3])
def test_pause(count):
    model = untrained(steps=3)
    model, each = replace(model, projection=Pause(model.width, count)), []
    for problem in PROBLEMS:
        prompt, closing = model.prompt_ids(problem.prompt), model.format.closing
        pauses = model.projection.vectors.expand(1, 3, -1)
        x = torch.cat([embed(model, prompt), pauses, embed(model, closing)], 1)
        each.append(written(model, model.lm, x, f"The answer is: {problem.answer}")[0])
    by_hand = {"answer": torch.cat(each).mean()}
    assert_same_loss_and_gradient(model, losses(model, PROBLEMS, "pause"), by_hand)
