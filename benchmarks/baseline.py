"""The code to beat: what a careful engineer writes on the public transformers API.

Clean rollouts are reused, all pairs run in one batch, the candidates ride side by side in one pass,
and logits are computed only where they are read. It needs prompts of one length.
"""

import inspect
import itertools
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from scit.checkpoints.folders import pretrained
from scit.engine.scoring import AnswerTree
from scit.models import LatentModel, codi_projection, published_format
from scit.pairs import Pair, make_pairs
from scit.patching import Patch

GPT2, LLAMA = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = "balls[P=10..40,B=10..40]"
Cache = list[tuple[Tensor, Tensor]]
Rollout = tuple[list[Tensor], Cache, int]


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


def _run(model: LatentModel, x: Tensor, cache: Cache, **extra: Any) -> tuple[Tensor, Cache]:
    past: Any = DynamicCache()
    for layer, (k, v) in enumerate(cache):
        past.update(k, v, layer)
    base = model.lm.base_model
    extra[
        "cache" if "cache" in inspect.signature(base.forward).parameters else "past_key_values"
    ] = past
    hidden = base(inputs_embeds=x, use_cache=True, **extra).last_hidden_state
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
    """Log-probabilities, [patch, pair, candidate]."""
    chunks = []
    for chunk in (pairs[start : start + rows] for start in range(0, len(pairs), rows)):
        own, other = (
            _rollout(model, [pair.get(side).text for pair in chunk])
            for side in ("recipient", "oracle")
        )
        tree = AnswerTree(model, [list(pair.candidates.values()) for pair in chunk])
        tail, (readers, tokens) = model.lm.get_input_embeddings()(tree.ids), tree.picks
        mask = torch.nn.functional.pad(tree.visible, (0, 0, 1, 0))
        mask = torch.nn.functional.pad(mask, (own[2] + model.steps, 0), value=True)
        where = {"attention_mask": mask[:, None], "position_ids": mask.sum(-1) - 1}
        scores, each = [], torch.arange(len(chunk))[:, None, None]
        for patch in patches:
            h, cache = _patched(model, own, other, patch)
            out, _ = _run(model, torch.cat([h, tail], 1), cache, **where)
            logp = model.lm.lm_head(out[:, tree.root + 1 :].contiguous()).float().log_softmax(-1)
            scores.append((logp[each, readers, tokens] * (readers >= 0)).sum(-1))
        chunks.append(torch.stack(scores))
    return torch.cat(chunks, 1).cpu()
