"""What a patch means, written to be checked by eye.

One pair, one patch, one step and one candidate at a time, on transformers' own forward pass and
cache. It shares no code with the engine beyond tokenizing and the latent step.
"""

import inspect
import math
import sys
import zlib
from contextlib import ExitStack
from functools import lru_cache, partial
from types import SimpleNamespace

import numpy as np
import torch
from transformers import DynamicCache


def run(model, x, cache, change=None):
    """Feed embeddings after a cache of [keys, values] per layer.

    `change(layer, stream)` may write to the stream that enters each layer.
    """
    past, base, seen = DynamicCache(), model.lm.base_model, SimpleNamespace(streams=[])
    for layer, (k, v) in enumerate(cache):
        past.update(k, v, layer)

    def enter(layer, block, args):
        stream = args[0].clone()
        if change:
            change(layer, stream[0])
        seen.streams.append(stream[0].clone())
        return stream, *args[1:]

    def leave(module, args, out):
        seen.hidden = out[0][0, -1]

    name = "cache" if "cache" in inspect.signature(base.forward).parameters else "past_key_values"
    with ExitStack() as hooks:
        hooks.enter_context(base.register_forward_hook(leave))
        for layer, block in enumerate(base.h if hasattr(base, "h") else base.layers):
            hook = block.register_forward_pre_hook(partial(enter, layer), prepend=True)
            hooks.enter_context(hook)
        seen.logits = model.lm(inputs_embeds=x[None], use_cache=True, **{name: past}).logits[0]
    seen.cache = [[layer.keys, layer.values] for layer in past.layers]
    return seen


def embed(model, ids):
    return model.lm.get_input_embeddings()(torch.tensor(ids))


def think(model, hidden, fed, text):
    """The latent after those in the list `fed`."""
    earlier = (lambda: torch.stack(fed)[None]) if fed else None
    return model.think(hidden[None], len(fed) + 1, [text], earlier=earlier)[0]


@lru_cache(64)
def clean(model, text):
    """The latents h_1..h_stop, the finished cache and streams, and the prompt's length."""
    ids = model.prompt_ids(text)
    runs = [run(model, embed(model, ids), [])]
    latents, h = [], think(model, runs[0].hidden, [], text)
    for _ in range(model.steps):
        latents.append(h)
        runs.append(run(model, h[None], runs[-1].cache))
        [h], done = model.think_or_stop(runs[-1].hidden[None], torch.stack(latents)[None], [text])
        if done:
            break
    streams = [torch.cat(layer) for layer in zip(*(one.streams for one in runs), strict=True)]
    found = {"latents": latents, "cache": runs[-1].cache, "streams": streams}
    return SimpleNamespace(n=len(ids), stop=len(latents), text=text, **found)


def turned(model, layer, key, shift):
    """A key, `shift` positions later, by the architecture's own rotation."""
    base = model.lm.base_model
    if not hasattr(base, "rotary_emb"):
        return key
    typed = "layer_type" in inspect.signature(base.rotary_emb.forward).parameters
    kind = [base.config.layer_types[layer]] if typed else []
    cos, sin = base.rotary_emb(key, torch.tensor([[shift]]), *kind)
    size, key = cos.hypot(sin), key[None, None, None]
    rotate = sys.modules[type(base.rotary_emb).__module__].apply_rotary_pos_emb
    return rotate(key, key, cos / size, sin / size)[0].flatten()


def partner(patch, latent, own, other):
    if patch.align == "stretch":
        return math.ceil(latent * other.stop / own.stop)
    return latent + patch.shift if patch.align == "start" else other.stop - (own.stop - latent)


def step_of(patch, own):
    if patch.share is not None:
        return 1 + int(patch.share * own.stop + 0.5)
    return patch.step if patch.step else max(own.stop, 1) - patch.back


def places(model, pair, patch, entries):
    """(recipient's position, source's position), listed for the prompt and for the latents."""
    sides = (
        pair.get("recipient"),
        pair.get(patch.source if patch.write == "source" else "recipient"),
    )
    own, other = (clean(model, side.text) for side in sides)
    prompt, tail = {}, {}
    if patch.segment in ("prompt", "full") and patch.tokens:
        prompt = {range(own.n)[token]: range(other.n)[token] for token in patch.tokens}
    elif patch.segment in ("prompt", "full"):
        spans = [
            model.token_span(side.text, side.fields[patch.field]) if patch.field else range(own.n)
            for side in sides
        ]
        prompt = dict(zip(*spans, strict=True))
    for latent in range(1, entries + 1) if patch.segment in ("latent", "full") else ():
        named = not patch.latents or {latent, latent - entries - 1} & {*patch.latents}
        recent = patch.window is None or latent > entries - patch.window
        theirs = partner(patch, latent, own, other)
        if named and recent and 1 <= theirs <= other.stop:
            tail[own.n + latent - 1] = other.n + theirs - 1
    return sorted(prompt.items()), sorted(tail.items())


def noise(patch, own, site, position, shape):
    draw = np.random.default_rng([patch.seed, zlib.crc32(ascii(own.text).encode()), site, position])
    normal = torch.from_numpy(draw.standard_normal(shape, np.float32))
    return normal / normal.norm(dim=-1, keepdim=True)


class Patched:
    """One patched rollout of `pairs[index]`. `cache` is as the closing marker finds it."""

    def __init__(self, model, pairs, index, patch):
        self.model, self.pair, self.index = model, pairs[index], index
        self.own = own = clean(model, self.pair.get("recipient").text)
        self.everyone = lambda: [clean(model, pair.get("recipient").text) for pair in pairs]
        self.residual = [part for part in patch.parts if part.component == "residual"]
        self.residual.sort(key=self.first_step)
        self.sources = {
            part.source: clean(model, self.pair.get(part.source).text) for part in patch.parts
        }
        self.regions = {part: places(model, self.pair, part, own.stop) for part in self.residual}
        parts = [part for part in patch.parts if part.component != "residual"]
        parts = [part for part in parts if step_of(part, own) >= 1]
        parts.sort(key=lambda part: step_of(part, own))
        last = run(model, embed(model, model.prompt_ids(own.text)), [], partial(self.stream, 0))
        self.latents, self.cache = [], last.cache
        stop, deciding = own.stop, False
        for step in range(1, model.steps + 2):
            now = [part for part in parts if step_of(part, own) == step]
            lasting = self.edited(self.cache, [part for part in now if not part.once], step)
            self.cache = self.edited(lasting, [part for part in now if part.once], step)
            if any(part.restop for part in now):
                stop, deciding = self.new_stop(now, step), True
            if step > stop or any(not part.resume for part in now):
                self.cache = [
                    [part[:, :, : own.n + stop] for part in layer] for layer in self.cache
                ]
                break
            h = think(model, last.hidden, self.latents, own.text)
            for part in parts:
                if part.hidden and (part in now or (part.hold and step_of(part, own) < step)):
                    h = self.vector(part, h, step)
            self.latents.append(h)
            last = run(model, h[None], self.cache, partial(self.stream, own.n + step - 1))
            self.cache = [
                [torch.cat([old, new[:, :, -1:]], 2) for old, new in zip(*layers, strict=True)]
                for layers in zip(lasting, last.cache, strict=True)
            ]
            fed = torch.stack(self.latents)[None]
            if deciding and model.think_or_stop(last.hidden[None], fed, [own.text])[1]:
                stop = step

    def new_stop(self, parts, step):
        """The most latents that a rollout may take, once `restop` has acted at this step."""
        lenders = [part for part in parts if part.hidden and part.write == "source"]
        if not lenders:
            return self.model.steps if step <= self.own.stop else step - 1
        patch, other = lenders[-1], self.sources[lenders[-1].source]
        if partner(patch, step, self.own, other) <= other.stop:
            return self.model.steps
        whole_tail = (
            patch.segment in ("latent", "full")
            and (patch.component, patch.latents, patch.window) == ("kv", None, None)
            and len(patch.sites_in(self.model.layers, self.model.heads))
            == self.model.layers * self.model.heads
        )
        return other.stop if whole_tail and (patch.align, patch.shift) == ("start", 0) else step - 1

    def first_step(self, patch):
        named = [t if t > 0 else max(self.own.stop + 1 + t, 1) for t in patch.latents or [1]]
        return min(named) if patch.segment == "latent" else 1

    def push(self, patch, axes):
        array = torch.as_tensor(patch.direction.array).float()
        return array if array.ndim == axes else array[self.index]

    def without_source(self, patch, old, site, position):
        if patch.write == "noise":
            return old.norm() * noise(patch, self.own, site, position, old.shape)
        return 0 * old if patch.write == "zero" else old + self.push(patch, 1)

    def vector(self, patch, h, step):
        """What is fed in place of `h`."""
        if patch.write == "source":
            other = self.sources[patch.source]
            return other.latents[np.clip(partner(patch, step, self.own, other), 1, other.stop) - 1]
        if patch.write == "mean":
            back = self.own.stop - step + 1
            return torch.stack([o.latents[-back] for o in self.everyone() if o.stop >= back]).mean(
                0
            )
        return self.without_source(patch, h, 0, self.own.n + step - 1)

    def stream(self, start, layer, x):
        """Write to the residual stream of the positions from `start` on."""
        for patch in (part for part in self.residual if layer in part.layers):
            for here, there in sum(self.regions[patch], []):
                if start <= here < start + len(x) and patch.write == "source":
                    x[here - start] = self.sources[patch.source].streams[layer][there]
                elif start <= here < start + len(x):
                    old = x[here - start]
                    x[here - start] = self.without_source(patch, old, 1 + 3 * layer, here)

    def entry(self, other, layer, part, head, here, there):
        new = other.cache[layer][part][0, head, there]
        return turned(self.model, layer, new, here - there) if part == 0 else new

    def mean_entry(self, layer, part, head, here):
        own, found = self.own, []
        for other in self.everyone():
            there = here if here < own.n else here - own.n - own.stop + other.n + other.stop
            if there < other.n if here < own.n else there >= other.n:
                found.append(self.entry(other, layer, part, head, here, there))
        return torch.stack(found).mean(0)

    def edited(self, cache, patches, step):
        model, cache = self.model, [[part.clone() for part in layer] for layer in cache]
        for patch in patches:
            sites = patch.sites or [
                (layer, head)
                for layer in patch.layers or range(model.layers)
                for head in patch.heads or range(model.heads)
            ]
            for region in places(model, self.pair, patch, step - 1):
                for layer, head in sites:
                    for part in ("kv".index(name) for name in patch.component):
                        self.write(patch, cache[layer][part][0, head], region, layer, part, head)
        return cache

    def write(self, patch, entries, region, layer, part, head):
        for count, (here, there) in enumerate(region):
            if patch.write == "source":
                entries[here] = self.entry(
                    self.sources[patch.source], layer, part, head, here, there
                )
            elif patch.write == "mean":
                entries[here] = self.mean_entry(layer, part, head, here)
            elif patch.write == "noise":
                shape = self.model.heads, len(region), self.model.head_width
                drawn = noise(patch, self.own, 2 + 3 * layer + part, region[0][0], shape)
                entries[here] = entries[here].norm() * drawn[head, count]
            elif patch.write == "zero":
                entries[here] = 0
            else:
                entries[here] += self.push(patch, 3)[layer, head]


@torch.no_grad()
def scores(model, pairs, patches):
    """Log-probabilities, [patch, pair, candidate]."""
    found = torch.empty(len(patches), len(pairs), len(pairs[0].candidates))
    for i, patch in enumerate(patches):
        for j, pair in enumerate(pairs):
            cache = Patched(model, pairs, j, patch).cache
            for c, candidate in enumerate(pair.candidates.values()):
                answer = model.answer_ids(candidate)
                logits = run(model, embed(model, model.lead_ids() + answer[:-1]), cache).logits
                logp = logits[-len(answer) :].float().log_softmax(-1)
                found[i, j, c] = logp[range(len(answer)), answer].sum()
    return found


@torch.no_grad()
def greedy(model, pairs, index, patch):
    """The text written from a patched state."""
    cache, ids, written = Patched(model, pairs, index, patch).cache, model.format.closing, []
    for _ in range(model.format.max_tokens):
        last = run(model, embed(model, ids), cache)
        last.logits[-1, list(model.format.banned)] = -torch.inf
        cache, ids = last.cache, [last.logits[-1].argmax().item()]
        if ids[0] in model.format.stops:
            break
        written += ids
    return model.tokenizer.decode(written)
