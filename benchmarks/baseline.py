"""The code to beat: what a careful engineer writes on the public transformers API.

Its linear layers have pre-packed oneDNN weights, as scit's do, so that a ratio does not depend on
who made the CPU. Clean rollouts are reused, all pairs run in one batch, the candidates ride side
by side in one pass, and logits are computed only where they are read.
"""

import copy
import inspect
import itertools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.pytorch_utils import Conv1D

from scit.checkpoints.folders import pretrained
from scit.engine.scoring import AnswerTree
from scit.models import Format, LatentModel, codi_projection, published_format
from scit.models.kernels import onednn_works
from scit.models.steps import Soft
from scit.pairs import Pair, make_pairs
from scit.patching import Patch

GPT2, LLAMA = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = "balls[P=10..40,B=10..40]"
Cache = list[tuple[Tensor, Tensor]]
Rollout = tuple[list[Tensor], Cache, int]


def with_onednn(model: LatentModel) -> LatentModel:
    """The baseline's own copy of a model, with its weights packed before any clock starts."""
    lm = copy.deepcopy(model.lm, {id(weight): weight for weight in model.lm.parameters()})
    ops, usable = torch.ops.mkldnn, model.device.type == "cpu" and onednn_works()
    for layer in lm.modules() if usable else ():
        if isinstance(layer, Conv1D | nn.Linear):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            packed = ops._reorder_linear_weight(weight.contiguous(), 256)
            vars(layer)["forward"] = lambda x, w=packed, b=layer.bias: ops._linear_pointwise(
                x.contiguous(), w, b, "none", [], ""
            )
    return replace(model, lm=lm)


def stock(backbone: str) -> LatentModel:
    """A real backbone with a random projection: its answers mean nothing, its cost is CODI's."""
    torch.manual_seed(0)
    lm, tokenizer = pretrained(backbone, added=3)
    table = lm.requires_grad_(False).get_input_embeddings().weight
    table[-3:] = table[1000:1003]
    text = published_format("codi", len(table) - 3, tokenizer.eos_token_id)
    return LatentModel(lm, tokenizer.backend_tokenizer, text, 6, codi_projection(table.shape[1]))


def grid(name: str, model: LatentModel) -> tuple[list[Pair], list[Patch]]:
    """The pairs and patches of a grid. For GPT-2 these are 9, 60 and 144 patches."""
    every, parts = range(model.layers), ("k", "v", "kv")
    late = every[2 * model.layers // 3 :]
    groups = [None, late, late[: len(late) // 2], late[len(late) // 2 :], every[: late[0]]]
    axes: dict[str, Any] = {
        "segments": (96, [6], ["latent", "prompt", "full"], parts),
        "localization": (32, [5, 6], ["latent"], parts, groups, [None], [False, True]),
        "heads": (16, [6], ["latent"], ["v"], every, range(model.heads)),
    }
    count, *fields = axes[name]
    return make_pairs(TASK, count, 0, model), [Patch(*one) for one in itertools.product(*fields)]


def _cache_argument(model: LatentModel, past: Any) -> dict[str, Any]:
    named = inspect.signature(model.lm.base_model.forward).parameters
    return {"cache" if "cache" in named else "past_key_values": past, "use_cache": True}


def _run(model: LatentModel, x: Tensor, cache: Cache, **extra: Any) -> tuple[Tensor, Cache]:
    past: Any = DynamicCache()
    for layer, (k, v) in enumerate(cache):
        past.update(k, v, layer)
    hidden = model.lm.base_model(inputs_embeds=x, **_cache_argument(model, past), **extra)[0]
    return hidden, [(layer.keys, layer.values) for layer in past.layers]


def _rollout(model: LatentModel, prompts: list[str]) -> Rollout:
    ids = torch.tensor([model.prompt_ids(prompt) for prompt in prompts], device=model.device)
    out, cache = _run(model, model.lm.get_input_embeddings()(ids), [])
    latents = [model.projection(out[:, -1:])]
    for _ in range(model.steps - 1):
        out, cache = _run(model, latents[-1], cache)
        latents.append(model.projection(out))
    return latents, cache, ids.shape[1]


def _patched(
    model: LatentModel, own: Rollout, other: Rollout, patch: Patch
) -> tuple[Tensor, Cache]:
    step, n = patch.step_for(model.steps), own[2]
    end, heads = n + step - 1, list(patch.heads) if patch.heads else slice(None)
    span = slice(n if patch.segment == "latent" else 0, n if patch.segment == "prompt" else end)
    cache = []
    for layer, (ours, theirs) in enumerate(zip(own[1], other[1], strict=True)):
        entry = [part[:, :, :end] for part in ours]
        for i, component in enumerate("kv"):
            if component in patch.component and layer in (patch.layers or [layer]):
                entry[i] = entry[i].clone()
                entry[i][:, heads, span] = theirs[i][:, heads, span]
        cache.append((entry[0], entry[1]))
    h = (other if patch.hidden else own)[0][step - 1]
    for _ in range(model.steps - step):
        out, cache = _run(model, h, cache)
        h = model.projection(out)
    return h, cache


@torch.inference_mode()
def batched(model: LatentModel, pairs: list[Pair], patches: list[Patch], rows: int = 64) -> Tensor:
    """Log-probabilities, [patch, pair, candidate]. The prompts must have one length."""
    chunks = []
    for chunk in (pairs[start : start + rows] for start in range(0, len(pairs), rows)):
        own, other = (
            _rollout(model, [pair.get(side).text for pair in chunk])
            for side in ("recipient", "oracle")
        )
        tree = AnswerTree(model, [list(pair.candidates.values()) for pair in chunk])
        tail, (nodes, places) = model.lm.get_input_embeddings()(tree.ids), tree.picks
        mask = F.pad(tree.visible, (0, 0, 1, 0))
        mask = F.pad(mask, (own[2] + model.steps, 0), value=True)
        where = {"attention_mask": mask[:, None], "position_ids": mask.sum(-1) - 1}
        scores, each = [], torch.arange(len(chunk))[:, None, None]
        tokens, readers = tree.wanted[each, nodes, places], (nodes - tree.root).clamp(min=0)
        for patch in patches:
            h, cache = _patched(model, own, other, patch)
            out, _ = _run(model, torch.cat([h, tail], 1), cache, **where)
            logp = model.lm.lm_head(out[:, tree.root + 1 :].contiguous()).float().log_softmax(-1)
            scores.append((logp[each, readers, tokens] * (nodes >= 0)).sum(-1))
        chunks.append(torch.stack(scores))
    return torch.cat(chunks, 1).cpu()


def soft_thinker(backbone: str, steps: int = 64) -> LatentModel:
    """An instruct model that takes a fixed number of soft tokens, a cue, and writes four tokens."""
    lm, tokenizer = pretrained(backbone)
    cue = tuple(tokenizer("\nThe final answer is").input_ids)
    text = Format((), cue, tokenizer.eos_token_id, prefix="", max_tokens=4)
    return LatentModel(lm.requires_grad_(False), tokenizer.backend_tokenizer, text, steps, Soft())


@torch.inference_mode()
def soft_answers(model: LatentModel, questions: list[str]) -> list[str]:
    """What a model writes after its soft tokens, from one left-padded batch.

    As in `generate`, a row that has stopped stays in the batch, masked, until all have.
    """
    embed, head = model.lm.get_input_embeddings(), model.lm.lm_head
    rows = [torch.tensor(model.prompt_ids(question)) for question in questions]
    ids = nn.utils.rnn.pad_sequence(rows, True, -1, padding_side="left").to(model.device)
    cache, mask = _cache_argument(model, DynamicCache()), ids[:, :0]

    def feed(x: Tensor, real: Tensor | None = None) -> Tensor:
        nonlocal mask
        mask = torch.cat([mask, mask.new_ones(x.shape[:2]) if real is None else real], 1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -x.shape[1] :]
        where = {"attention_mask": mask, "position_ids": positions}
        return model.lm.base_model(inputs_embeds=x, **where, **cache)[0][:, -1:]

    ends, stops = ids.new_tensor(model.format.stops), ids.new_tensor(getattr(model.stop, "ids", ()))
    logits = head(feed(embed(ids.clamp(min=0)), ids >= 0))
    thinking = torch.ones_like(ids[:, :1], dtype=torch.bool)
    for step in range(1, model.steps + 1):
        best, top = logits.topk(10)
        hidden = feed(((best / 0.6).softmax(-1)[..., None] * embed(top)).sum(-2), thinking)
        if step < model.steps:
            logits = head(hidden)
            thinking = thinking & ~torch.isin(logits.argmax(-1), stops)
        if not thinking.any():
            break
    ids, written = ids.new_tensor([model.format.closing] * len(rows)), []
    ended = torch.zeros_like(thinking)
    while len(written) < model.format.max_tokens and not ended.all():
        ids = head(feed(embed(ids))).argmax(-1)
        ended |= torch.isin(ids, ends)
        written.append(ids.masked_fill(ended, -1))
    lines = torch.cat(written, 1).tolist()
    return [model.tokenizer.decode([token for token in line if token >= 0]) for line in lines]


def screened(model: LatentModel, questions: list[str], rows: int = 64) -> list[str]:
    """`soft_answers` for any number of questions, in batches of like length."""
    order = sorted(questions, key=lambda question: len(model.prompt_ids(question)))
    replies: dict[str, str] = {}
    for start in range(0, len(order), rows):
        batch = order[start : start + rows]
        replies.update(zip(batch, soft_answers(model, batch), strict=True))
    return [replies[question] for question in questions]


@torch.inference_mode()
def generated(model: LatentModel, questions: list[str]) -> Tensor:
    """`model.steps` greedy tokens for each question, from `generate` on one left-padded batch."""
    rows = [torch.tensor(model.prompt_ids(question)) for question in questions]
    ids = nn.utils.rnn.pad_sequence(rows, True, -1, padding_side="left").to(model.device)
    model.lm.generation_config.eos_token_id = None
    written = model.lm.generate(
        ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=model.steps, do_sample=False
    )
    return written[:, ids.shape[1] :]
