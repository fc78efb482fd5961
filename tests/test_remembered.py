"""Remembered work: what it saves, and that it can never change a result."""

import copy
import os
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from test_engine import CLEAN, PAIRS, passes_during, stopping_on_a_token, tiny
from transformers.models.llama import modeling_llama

import scit
from scit import Case, Engine, InputError, Patch, Sampling, remembered
from scit.cli import main
from scit.engine import collecting
from scit.models.steps import PerProblem, Soft
from scit.pairs import Source

PATCHES = [Patch(), Patch(2, hidden=True, restop=True), Patch(write="mean"), Patch(write="noise")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SCIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def everything(engine):
    return [
        engine.interchange(PAIRS, PATCHES, decode=True),
        engine.decode(PAIRS, PATCHES[:1], Sampling(samples=2)),
        engine.replies(PAIRS, [Patch(9, None, resume=False)], past_stop="skip"),
    ]


def assert_same(tables, others, **tolerance):
    for table, other in zip(tables, others, strict=True):
        pd.testing.assert_frame_equal(table, other, **tolerance)


def test_a_finished_run_returns_the_same_tables_without_a_pass(monkeypatch):
    first, second = Engine(stopping_on_a_token()), Engine(stopping_on_a_token())
    measured, recalled = everything(first), []
    assert not passes_during(monkeypatch, lambda: recalled.extend(everything(second)))
    assert_same(recalled, measured, check_exact=True)
    assert second.batch_sizes == first.batch_sizes
    assert_same(everything(Engine(first.model, remember=False)), measured, atol=1e-3)
    with pytest.raises(InputError, match="out of range"):
        second.replies(PAIRS, [Patch(9, None, resume=False)])


def test_a_second_question_rolls_no_prompt_out_again_and_shares_replies(monkeypatch):
    model = stopping_on_a_token()
    Engine(model).interchange(PAIRS, [CLEAN, Patch()], decode=True)
    engine, prompts = Engine(model), [pair.recipient for pair in PAIRS[::-2]]
    assert not passes_during(monkeypatch, lambda: (engine.answer(prompts), engine.stops(PAIRS)))
    found = engine.interchange(PAIRS, [Patch(segment="full", hidden=True)])
    assert engine.store.computed == 0 and engine.store.rebuilt == 2 * len(PAIRS)
    fresh = Engine(model, remember=False).interchange(PAIRS, [Patch(segment="full", hidden=True)])
    assert_same([found], [fresh], atol=1e-3)


def test_thoughts_and_tables_are_recalled_without_a_pass(monkeypatch):
    model, prompts = replace(tiny("llama"), projection=Soft()), [p.recipient for p in PAIRS]

    def run(about, found):
        engine = Engine(model)

        def norms():
            last = engine.record(prompts)["residuals"].values[:, -1, -1]
            return pd.DataFrame({"norm": np.linalg.norm(last, axis=-1), "about": about})

        found += [scit.transcripts(engine, prompts), engine.remembered_table(about, prompts, norms)]

    first, second, other = [], [], []
    run("a", first)
    run("b", other)
    assert not passes_during(monkeypatch, lambda: run("a", second))
    assert_same(second, first, check_exact=True)
    assert set(other[1]["about"]) == {"b"}
    expected = Engine(model, remember=False).states(prompts).latents[:, :-1]
    torch.testing.assert_close(torch.stack(Engine(model).latents(prompts)), expected)


def test_an_interrupted_run_resumes_from_its_last_pass(monkeypatch):
    model, patches, read = tiny("gpt2"), [Patch(step) for step in (2, 3, 4, 5)], []
    original = collecting._Collector.read

    def three_passes(self, one):
        if len(read) == 3:
            read.append(None)
            raise KeyboardInterrupt
        read.append(set(one.cells.patch))
        return original(self, one)

    monkeypatch.setattr(collecting._Collector, "read", three_passes)
    with pytest.raises(KeyboardInterrupt):
        Engine(model).replies(PAIRS, patches)
    resumed = Engine(model).replies(PAIRS, patches)
    assert read == [{0}, {1}, {2}, None, {3}]
    assert_same([resumed], [Engine(model, remember=False).replies(PAIRS, patches)])


def edited(model, monkeypatch):
    lm = copy.deepcopy(model.lm)
    weight = lm.model.layers[0].mlp.down_proj.weight.data
    weight[:, [0, 1]] = weight[:, [1, 0]]
    return replace(model, lm=lm)


def unrotated(model, monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_, **__: (q, k))
    return model


@pytest.mark.parametrize(
    "change",
    [
        edited,
        unrotated,
        lambda model, _: replace(model, steps=3),
        lambda model, _: replace(model, projection=Soft(top=3)),
        lambda model, _: replace(model, format=replace(model.format, prefix="")),
    ],
)
def test_a_changed_model_is_not_given_the_old_results(change, monkeypatch):
    model = replace(tiny("llama"), projection=Soft())
    before = Engine(model).interchange(PAIRS, [CLEAN])["logp_recipient"]
    changed = change(model, monkeypatch)
    after = Engine(changed).interchange(PAIRS, [CLEAN])["logp_recipient"]
    fresh = Engine(changed, remember=False).interchange(PAIRS, [CLEAN])["logp_recipient"]
    assert np.allclose(after, fresh, atol=1e-4) and not np.allclose(after, before, atol=1e-3)


def test_all_that_a_cell_reads_is_in_its_key():
    model, push = tiny("gpt2"), torch.randn(2, 32)
    pushed = Patch(2, None, hidden=True, write="add", direction=push)
    texts = "Alice has 7 balls .", "She has 9 books ."

    def spanning(span, steps):
        own, other = (Source(text, "7", {"x": span}, marks={"m": steps}) for text in texts)
        return [Case(own, oracle=other)]

    field, marked = Patch(segment="prompt", field="x"), Patch(segment=None, hidden=True, mark="m")
    for cases, patch, answer in [
        (spanning((0, 3), (1, 2)), field, "7"),
        (spanning((0, 8), (1, 2)), field, "7"),
        (spanning((0, 8), (1, 2)), field, "8"),
        (spanning((0, 8), (1, 2)), marked, "8"),
        (spanning((0, 8), (2, 4)), marked, "8"),
        (PAIRS[:2], Patch(write="mean"), "7"),
        (PAIRS[:1], Patch(write="mean"), "7"),
        (PAIRS[:2], pushed, "7"),
        (PAIRS[1::-1], pushed, "7"),
        (PAIRS[1::-1], pushed, "7"),
    ]:
        asked = cases, [patch], [[answer]] * len(cases)
        expected = Engine(model, remember=False).scores(*asked)
        np.testing.assert_allclose(Engine(model).scores(*asked), expected, atol=1e-4)
        if cases == PAIRS[1::-1]:
            push *= 2  # in place, as an optimizer would


def test_a_model_with_code_of_the_users_own_is_not_remembered(folder):
    Engine(replace(tiny("gpt2"), stop=PerProblem(lambda question: 2))).answer(["Alice has"])
    assert not folder.exists()


def overwritten(path):
    path.write_bytes(b"rubbish" * 1000)


def truncated(path):
    os.truncate(path, path.stat().st_size // 2)


def altered(path):
    with sqlite3.connect(path) as database:
        database.execute("UPDATE records SET value = zeroblob(length(value))")
    database.close()


def blocked(path):
    path.unlink()
    path.parent.rmdir()
    path.parent.write_text("a file, where the folder should be")


@pytest.mark.parametrize("damage", [overwritten, truncated, altered, blocked])
def test_a_damaged_or_unwritable_store_costs_only_time(damage, folder):
    expected = Engine(tiny("gpt2")).interchange(PAIRS, PATCHES)
    damage(next(folder.iterdir()))
    assert_same([Engine(tiny("gpt2")).interchange(PAIRS, PATCHES)], [expected], atol=1e-3)
    again = Engine(tiny("gpt2"))
    again.interchange(PAIRS, PATCHES)
    assert (again.store.computed > 0) == (damage is blocked)


def test_the_store_is_private_holds_no_prompt_and_keeps_to_its_limit(folder, monkeypatch):
    monkeypatch.setenv("SCIT_CACHE_GB", "0.00004")
    engine = Engine(tiny("gpt2"), store_bytes=0, disk_bytes=0)
    pairs = scit.make_pairs("balls", 64)
    for patch in PATCHES:
        engine.interchange(pairs, [patch])
    [path] = folder.iterdir()
    assert engine.store.computed == len(engine.store.marks)
    assert 20_000 < path.stat().st_size <= 40_000 and b"balls" not in path.read_bytes()
    assert not (folder.stat().st_mode | path.stat().st_mode) & 0o077


WRITER = """
import itertools
from scit.remembered import shared
memory = shared()
for number in itertools.count():
    memory.write([(b"first", b"%d" % number), (b"second", bytes(200_000) + b"%d" % number)])
    print(flush=True)
"""


def test_writers_that_are_killed_leave_whole_records():
    def killed_after(writes):
        with subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE) as writer:
            writer.stdout.read(writes)
            writer.send_signal(signal.SIGKILL)

    with ThreadPoolExecutor() as pool:
        list(pool.map(killed_after, [5, 10, 15]))
    found = remembered.shared().read([b"first", b"second"])
    assert len(found[b"first"]) >= 30
    assert found[b"first"] == [value[200_000:] for value in found[b"second"]]


def test_the_command_shows_and_clears_only_its_own_file(folder, capsys, monkeypatch):
    engine = Engine(replace(tiny("gpt2"), name="mine"))
    engine.answer(["Alice has"])
    (folder / "notes.txt").write_text("the user's")
    assert main(["cache"]) == 0 and "replies of mine" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0 and os.listdir(folder) == ["notes.txt"]
    engine.answer(["She has"])
    assert ("mine", "rollouts") in remembered.contents().parts
    monkeypatch.setenv("SCIT_CACHE_GB", "plenty")
    assert main(["cache"]) == 2 and "SCIT_CACHE_GB" in capsys.readouterr().err
