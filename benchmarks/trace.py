"""A trace, against a plain batched scan that reruns the model once for each site.

python benchmarks/trace.py [MODEL TASK]

The plain scan is written on the public transformers API, with oneDNN weights as scit's are. It
keeps a K/V cache, runs all pairs in one batch, rolls the donors out once, reads each reply for all
variables, and leaves out the pairs that count for none.
"""

import os
import sys
import time
from functools import cache, partial
from inspect import signature
from pathlib import Path
from typing import Any

import baseline
import pandas as pd
import torch
from torch import Tensor
from transformers import DynamicCache

import scit
from scit.engine import read_answer
from scit.models import LatentModel
from scit.pairs.support import unseen_problems
from scit.questions.holding import counting
from scit.questions.traces import SITE
from scit.templates import Problem

os.environ["SCIT_CACHE"] = "off"
MODEL, TASK, N = Path(__file__).parents[1] / "data" / "codi-gpt2-arithmetic", "balls", 24


class Rollout:
    """A batch of prompts of one length, taken through the latents by the model's own forward."""

    def __init__(self, model: LatentModel, problems: list[Problem]) -> None:
        self.model, self.cache, self.latents = model, DynamicCache(), list[Tensor]()
        ids = torch.tensor([model.prompt_ids(problem.prompt) for problem in problems])
        self.length, self.state = ids.shape[1], self.feed(model.lm.get_input_embeddings()(ids))

    def feed(self, x: Tensor) -> Tensor:
        base = self.model.lm.base_model
        name = "cache" if "cache" in signature(base.forward).parameters else "past_key_values"
        return base(inputs_embeds=x, **{name: self.cache}).last_hidden_state[:, -1:]

    def think(self, latent: Tensor | None = None) -> None:
        self.latents.append(self.model.projection(self.state) if latent is None else latent)
        self.state = self.feed(self.latents[-1])

    def take(self, donors: "Rollout", rows: list[int], slots: slice) -> None:
        for own, other in zip(self.cache.layers, donors.cache.layers, strict=True):
            for part in ("keys", "values"):
                getattr(own, part)[:, :, slots] = getattr(other, part)[rows, :, slots]

    def answer(self) -> list[str]:
        lm, text = self.model.lm, self.model.format
        ids, done = torch.tensor(text.closing).expand(len(self.state), -1), torch.tensor(False)
        written = list[Tensor]()
        while len(written) < text.max_tokens and not done.all():
            logits = lm.get_output_embeddings()(self.feed(lm.get_input_embeddings()(ids)))
            logits[..., list(text.banned)] = -torch.inf
            ids = logits.argmax(-1).masked_fill(done, text.end)
            written.append(ids)
            done = ids == text.end
        lines = torch.cat(written, 1).tolist()
        return [self.model.tokenizer.decode([i for i in ids if i != text.end]) for ids in lines]


def patched(problems: list[Problem], donors: Rollout, rows: list[int], site: Any) -> list[str]:
    """The replies to `problems[rows]`, with one site taken from their donors."""
    model, first = donors.model, problems[0]
    run = Rollout(model, [problems[row] for row in rows])
    if site.site == "prompt":
        span = model.token_span(first.prompt, first.fields[site.field])
        run.take(donors, rows, slice(span.start, span.stop))
    for step in range(1, model.steps + 1):
        kind, slot = site.site if site.site != "prompt" and site.latent == step else "", run.length
        if kind == "cut":
            run.take(donors, rows, slice(slot, slot + step - 1))
        run.think(donors.latents[step - 1][rows] if kind in ("h", "cut") else None)
        if kind == "entry":
            run.take(donors, rows, slice(slot + step - 1, slot + step))
    return run.answer()


@torch.no_grad()
def main(name: str | Path = MODEL, task: str = TASK) -> None:
    model = scit.load(name, device="cpu")
    scit.trace(model, task, 2, seed=1, latents=[1], details=False)  # compiles the kernels
    began = time.perf_counter()
    traced = scit.trace(model, task, N, solved=False, details=False)
    ours, pairs = time.perf_counter() - began, traced.pairs

    known = {problem.prompt: problem for problem in unseen_problems(task, 4 * len(pairs), 0, model)}
    recipients = [known[text] for text in pairs["recipient"]]
    rows = list(pairs.index[counting(pairs).any(axis=1)])
    sites = traced.table.query("n > 0")[SITE].drop_duplicates()
    plain_model = baseline.with_onednn(model)
    began = time.perf_counter()
    donors = Rollout(plain_model, [known[text] for text in pairs["source"]])
    for _ in range(model.steps):
        donors.think()
    replies = {site.Index: patched(recipients, donors, rows, site) for site in sites.itertuples()}
    plain = time.perf_counter() - began

    read = cache(partial(read_answer, model, expected=recipients[0].answer))
    scanned, same = traced.rows.query("table == 'sites'"), list[bool]()
    for index, texts in replies.items():
        own = scanned.merge(sites.loc[[index]]).set_index("pair")["answer"].fillna("")
        said = pd.Series([read(text) or "" for text in texts], rows)
        both = own.index.intersection(said.index)
        same += list(own[both] == said[both])
    assert sum(same) >= 0.99 * len(same) > 0, "Near ties aside, the two must give the same answers."
    print(
        f"{model.name}, {len(pairs)} pairs, {len(sites)} sites: the plain scan takes {plain:.1f} s"
    )
    print(f"{sum(same)} of {len(same)} answers are the same")
    print(f"scit.trace {ours:.1f} s: {plain / ours:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
