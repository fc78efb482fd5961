"""What a patch means, written to be checked by eye.

One pair, one patch and one candidate at a time, on transformers' own forward pass and cache.
It shares no code with the engine beyond tokenizing.
"""

import inspect

import torch
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb


def run(model, x, cache):
    """Feed embeddings after a cache of [keys, values] per layer."""
    past, base = DynamicCache(), model.lm.base_model
    for layer, (k, v) in enumerate(cache):
        past.update(k, v, layer)
    name = "cache" if "cache" in inspect.signature(base.forward).parameters else "past_key_values"
    out = base(inputs_embeds=x, use_cache=True, **{name: past}).last_hidden_state
    return out, [[layer.keys, layer.values] for layer in past.layers]


def embed(model, ids):
    return model.lm.get_input_embeddings()(torch.tensor([ids]))


def think(model, hidden):
    return model.projection(hidden.float()).to(hidden.dtype)


def clean(model, text):
    """The latents h_1..h_stop, the finished cache, and the prompt's length."""
    ids, latents = model.prompt_ids(text), []
    out, cache = run(model, embed(model, ids), [])
    for _ in range(model.steps):
        latents.append(think(model, out[:, -1:]))
        out, cache = run(model, latents[-1], cache)
        if model.stop and model.stop(torch.cat(latents, 1)).item():
            break
    return latents, cache, len(ids)


def turned(model, key, shift):
    if not hasattr(model.lm.base_model, "rotary_emb"):
        return key
    key = key[None, None, None]
    cos, sin = model.lm.base_model.rotary_emb(key, torch.tensor([[shift]]))
    return apply_rotary_pos_emb(key, key, cos, sin)[0].flatten()


def patched(model, pair, patch, everyone=(), index=0):
    """The cache when the closing marker is due."""
    recipient, source = pair.get("recipient"), pair.get(patch.source)
    (h_r, cache_r, n_r), (h_s, cache_s, n_s) = (clean(model, p.text) for p in (recipient, source))
    step = patch.step if patch.step else max(len(h_r), 1) - patch.back
    step_s = max(step + len(h_s) - len(h_r), 1) if patch.write == "source" else step
    others = [clean(model, p.recipient) for p in everyone] if patch.write == "mean" else []
    places = []  # (recipient's position, source's position)
    if patch.segment in ("prompt", "full"):
        spans = [
            model.token_span(p.text, p.fields[patch.field]) if patch.field else range(n)
            for p, n in ((recipient, n_r), (source if patch.write == "source" else recipient, n_r))
        ]
        places += zip(*spans, strict=True)
    if patch.segment in ("latent", "full"):
        count = min(step - 1, step_s - 1, step if patch.window is None else patch.window)
        places += [(n_r + step - 1 - back, n_s + step_s - 1 - back) for back in range(1, count + 1)]
    sites = patch.sites or [
        (layer, head)
        for layer in patch.layers or range(model.layers)
        for head in patch.heads or range(model.heads)
    ]
    cache = [[t[:, :, : n_r + step - 1].clone() for t in layer] for layer in cache_r]
    for layer, head in sites:
        for part in ("kv".index(name) for name in patch.component):
            for here, there in places:
                entry = cache[layer][part][0, head, here]
                if patch.write == "source":
                    new = cache_s[layer][part][0, head, there]
                    entry[:] = turned(model, new, here - there) if part == 0 else new
                elif patch.write == "zero":
                    entry[:] = 0
                elif patch.write == "mean":  # for prompts of one length
                    entry[:] = sum(o[1][layer][part][0, head, here] for o in others) / len(others)
                else:
                    direction = patch.direction.array
                    entry += (direction[index] if direction.ndim == 4 else direction)[layer, head]
    if not patch.resume or step > len(h_r):
        return cache
    h = h_r[step - 1]
    if patch.hidden and patch.write == "mean":
        h = sum(o[0][step - 1] for o in others) / len(others)
    elif patch.hidden:
        h = h_s[step_s - 1] if patch.write == "source" else 0 * h
    for _ in range(len(h_r) - step + 1):
        out, cache = run(model, h, cache)
        h = think(model, out)
    return cache


@torch.no_grad()
def scores(model, pairs, patches):
    """Log-probabilities, [patch, pair, candidate]."""
    lead = [*model.format.closing, *model.tokens(model.format.prefix)]
    found = torch.empty(len(patches), len(pairs), len(pairs[0].candidates))
    for i, patch in enumerate(patches):
        for j, pair in enumerate(pairs):
            cache = patched(model, pair, patch, pairs, j)
            for c, candidate in enumerate(pair.candidates.values()):
                answer = [*model.tokens(" " + candidate), model.format.end]
                out, _ = run(model, embed(model, lead + answer[:-1]), cache)
                logp = model.lm.lm_head(out)[0, -len(answer) :].float().log_softmax(-1)
                found[i, j, c] = logp[range(len(answer)), answer].sum()
    return found


@torch.no_grad()
def greedy(model, pair, patch):
    """The text written from a patched state."""
    cache, ids, written = patched(model, pair, patch), list(model.format.closing), []
    for _ in range(model.format.max_tokens):
        out, cache = run(model, embed(model, ids), cache)
        ids = [model.lm.lm_head(out)[0, -1].argmax().item()]
        if ids == [model.format.end]:
            break
        written += ids
    return model.tokenizer.decode(written)
