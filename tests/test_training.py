"""Training runs of a few updates: resuming, starting points, and refusals."""

import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerFast

import scit
from scit import InputError, Patch
from scit.basics import data_path
from scit.models.scratch import scratch_model
from scit.pairs import outside_support
from scit.pairs.tasks import get_task
from scit.training import loop as training
from scit.training.loop import train
from scit.training.objectives import losses, step_result
from scit.training.preparation import training_data
from scit.training.recipes import read_recipe, recipe_names
from scit.training.updates import _stage_taught, start_run, take_update

SHORT = {"updates": 6, "batch_size": 4, "evaluate_every": 2, "evaluate_on": 2, "keep_every": 4}
SMALL = SHORT | {"model": {"layers": 2, "width": 16, "heads": 2}, "steps": 2, "tasks": ["balls"]}


def same_weights(first, second):
    a, b = (load_file(folder / "model.safetensors") for folder in (first, second))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


@pytest.fixture
def backbone(tmp_path):
    """A folder with an ordinary language model in it."""
    torch.manual_seed(0)
    model = scratch_model([*get_task("balls").texts(), "<"], layers=2, width=16, heads=2)
    model.lm.save_pretrained(tmp_path / "base")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=model.tokenizer, eos_token="<end>")
    tokenizer.save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    recipe, killed = tmp_path / "recipe.yaml", tmp_path / "killed"
    recipe.write_text(
        yaml.safe_dump(SMALL | {"updates": 40, "evaluate_every": 10, "keep_every": 10})
    )
    code = (
        "import sys, torch, scit; torch.set_num_threads(int(sys.argv[1])); "
        "scit.train(*sys.argv[2:])"
    )
    run = subprocess.Popen(
        [sys.executable, "-c", code, str(torch.get_num_threads()), recipe, killed]
    )
    while not (killed / "resume.pt").exists() and run.poll() is None:
        time.sleep(0.005)
    run.kill()
    assert run.wait() == -signal.SIGKILL and not (killed / "scit.json").exists()
    resumed, whole = train(recipe, killed), train(recipe, tmp_path / "whole")
    assert same_weights(killed, tmp_path / "whole") and resumed.equals(whole)
    assert len(list(killed.glob("checkpoints/update-*/scit.json"))) == 4


@pytest.mark.parametrize(
    "extra",
    [
        {"objective": "simcot", "optimizer": "muon"},
        {"objective": "coconut", "curriculum": 0.9, "earlier_stages": 0.5},
        {"objective": "answer", "step_weight": 1},
        {"objective": "pause", "pause_per_step": True, "optimizer": "muon"},
        {"model": None, "lora": {"rank": 2, "dropout": 0.5}},
        {"model": None, "lora": {"rank": 2}, "standardize": True, "optimizer": "muon"},
    ],
)
def test_every_kind_of_run_resumes_exactly(tmp_path, monkeypatch, backbone, extra):
    recipe, update = (
        SMALL | extra | ({"backbone": backbone} if "lora" in extra else {}),
        training.take_update,
    )

    def interrupted(run, number):
        if number == 3:
            raise KeyboardInterrupt
        return update(run, number)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(training, "take_update", interrupted)
        train(recipe, tmp_path / "resumed")
    train(recipe, tmp_path / "resumed")
    train(recipe, tmp_path / "whole")
    train(recipe, tmp_path / "other", seed=1)
    assert same_weights(tmp_path / "resumed", tmp_path / "whole")
    assert not same_weights(tmp_path / "other", tmp_path / "whole")


@pytest.mark.parametrize("public", [False, True])
def test_a_lora_checkpoint_scores_like_the_model_that_was_trained(tmp_path, backbone, public):
    recipe = read_recipe(SMALL | {"model": None, "backbone": backbone, "lora": {"rank": 2}})
    run = start_run(recipe.model_copy(update={"learning_rate": 0.05}), "cpu")
    for update in range(3):
        take_update(run, update)
    training.save(run.model, tmp_path / "out", lora=run.lora | {"backbone": public and backbone})
    names, pairs = list(load_file(tmp_path / "out/model.safetensors")), scit.make_pairs("balls", 3)
    assert any(".lora_" in name for name in names) == public != any("ln_1" in n for n in names)
    live, loaded = (
        scit.interchange(m, pairs, [Patch()]) for m in (run.model, scit.load(tmp_path / "out"))
    )
    assert (live["logp_recipient"] - loaded["logp_recipient"]).abs().max() < 1e-3


def test_a_standardized_projection_is_saved_as_an_ordinary_one(tmp_path, backbone):
    changes = {"model": None, "backbone": backbone, "standardize": True, "learning_rate": 0.05}
    run = start_run(read_recipe(SMALL | changes), "cpu")
    training._loop(run, tmp_path / "out")
    loaded, states = scit.load(tmp_path / "out"), torch.randn(8, 16)
    assert type(loaded.projection[1]) is torch.nn.Linear is not type(run.model.projection[1])
    torch.testing.assert_close(
        loaded.projection(states), run.model.projection(states), atol=1e-4, rtol=0
    )


def test_repair_continues_from_a_checkpoint_and_widens_its_record(tmp_path):
    train(SMALL | {"tasks": ["balls[P=2..9]"]}, tmp_path / "first")
    first = scit.load(tmp_path / "first")
    assert "P runs over" in outside_support(get_task("balls"), first)
    assert all(pair.source_values["P"] <= 9 for pair in scit.make_pairs("balls", 20, model=first))
    repair = SHORT | {"init": str(tmp_path / "first"), "tasks": ["balls"], "learning_rate": 1e-6}
    train(repair, tmp_path / "second")
    second = scit.load(tmp_path / "second")
    moved = (second.lm.transformer.wpe.weight - first.lm.transformer.wpe.weight).abs().max()
    assert 0 < moved < 1e-4 and second.steps == 2
    assert outside_support(get_task("balls"), second) is None


@pytest.mark.parametrize("tasks", [None, ["balls", "books[holdout=0.05]"]])
def test_the_logs_problems_are_trained_on_in_no_wording(tasks):
    run = start_run(read_recipe(SMALL, tasks=tasks, evaluate_on=128), "cpu")
    seen = {str(problem.variables) for problem in run.data.draw(random.Random(0), 10_000)}
    assert len(run.held_out) == 128 and not seen & {str(p.variables) for p in run.held_out}


def test_a_repairs_log_leaves_out_what_the_first_run_trained_on():
    recipe = read_recipe(SHORT, init="tiny-natural", tasks="balls[holdout=0.9]", evaluate_on=64)
    problems = start_run(recipe, "cpu").held_out
    assert len(problems) == 64 and all(get_task("balls").held_out(p.variables) for p in problems)


def test_training_on_a_file_of_questions(tmp_path):
    lines = [
        json.dumps(
            {"question": f"What is {a} plus 2?", "answer": f"<<{a}+2={a + 2}>>\n#### {a + 2}"}
        )
        for a in range(150)
    ]
    (tmp_path / "sums.jsonl").write_text("\n".join(lines))
    (tmp_path / "recipe.yaml").write_text(
        yaml.safe_dump(SMALL | {"tasks": None, "data": "sums.jsonl"})
    )
    log = train(tmp_path / "recipe.yaml", tmp_path / "out")
    assert log["update"].tolist() == [2, 4, 6] and log["answer"].iloc[-1] < log["answer"].iloc[0]
    assert len(scit.load(tmp_path / "out").tokens("What is 149 plus 2?")) == 6
    assert str(tmp_path) not in (tmp_path / "out/scit.json").read_text()


def test_a_model_trained_on_several_counts_stops_at_several(tmp_path):
    train(SMALL | {"steps": 3, "minimum_steps": 2}, tmp_path)
    rows = scit.interchange(scit.load(tmp_path), scit.make_pairs("balls", 32), [Patch()])
    assert set(rows["stop"]) == {2, 3}


def test_another_recipe_overwrites_only_when_told_to(tmp_path):
    first = train(SMALL, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert train(SMALL, tmp_path).equals(first)
    with pytest.raises(InputError, match="--overwrite"):
        train(SMALL, tmp_path, seed=1)
    assert not train(SMALL, tmp_path, seed=1, overwrite=True).equals(first)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "change, message",
    [
        ({"updates": 0}, "updates: Input should be greater than 0"),
        ({"epochs": 3}, "epochs: there is no such key"),
        ({"tasks": ["bals"]}, "balls"),
        ({"earlier_stages": 0.3}, "needs objective: coconut"),
        ({"objective": "pause", "step_weight": 1}, "neither pause nor coconut"),
        ({"tasks": ["hops[depth=1]"], "step_weight": 1}, "these problems have only one"),
        ({"tasks": ["balls", "books[holdout=0]"]}, "trained on all"),
        ({"objective": "coconut", "standardize": True}, "needs a new projection"),
        ({"tasks": [get_task("balls")]}, "module:name"),
        ({"lora": {}}, "lora needs a backbone"),
        ({"objective": "coconut", "steps": 3}, "multiple of latents_per_stage"),
        ({"interchange": [{"patch": {"layers": [5]}, "transfer": 1}]}, "Layer 5"),
        ({"interchange": [{"patch": {"layer": 1}, "transfer": 1}]}, "'layer' is not one of"),
        ({"model": {"width": 10, "heads": 4}}, "width of 10"),
    ],
)
def test_a_bad_recipe_is_refused_before_anything_is_written(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train(SMALL | change, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_every_bundled_recipe_is_valid():
    assert len([read_recipe(name) for name in recipe_names()]) >= 12


def test_the_papers_recipe_trains_on_gsm8k_aug(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "Ann has {0}. Twice, less 1?||<<{0}*2={1}>> <<{1}-1={2}>> #### {2}"
    lines = [line.format(a, 2 * a, 2 * a - 1) for a in range(1, 60)]
    (tmp_path / "train.txt").write_text("\n".join(lines))
    data = training_data(read_recipe("codi-gpt2-paper"))
    assert not data.tasks and len(data.sample) == 59
    assert [step_result(step) for step in data.sample[4].steps] == ["10", "9"]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "name, in_the_way",
    [
        ("checkpoints/update-1000/weights.pt", False),
        ("checkpoints/update-000004/notes.txt", False),
        ("checkpoints/update-000004/model.safetensors", True),
        ("checkpoints/update-000004", True),
        ("checkpoints", True),
        ("recipe.json", True),
        ("resume.pt", True),
        ("log.csv", True),
        ("scit.json", True),
        ("model.safetensors", True),
    ],
)
def test_a_users_file_is_never_lost(tmp_path, name, in_the_way, overwrite):
    (mine := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("// my only copy")
    if in_the_way:
        with pytest.raises(InputError, match="scit did not write it"):
            train(SMALL, tmp_path, overwrite=overwrite)
        assert list(files(tmp_path)) == [mine]
    else:
        for seed in range(1 + overwrite):
            train(SMALL, tmp_path, overwrite=overwrite, updates=4, seed=seed)
    assert mine.read_text() == "// my only copy"


def test_overwriting_leaves_no_checkpoint_of_the_old_run(tmp_path):
    train(SMALL, tmp_path, keep_every=2)
    inside = tmp_path / "checkpoints/update-000002"
    with pytest.raises(InputError, match="holds the checkpoint that this recipe starts from"):
        train(SMALL, tmp_path, model=None, init=str(inside), overwrite=True)
    train(SMALL, tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["update-000004"]


SUMS = """
from scit.templates import Task
from sums_extra import EXTRA
program = {"answer": lambda a, b: a + b + EXTRA + %d}
t = Task("t", {"a": range(30), "b": range(30)}, program, "{a} {b}")
"""


@pytest.mark.parametrize("edit", [(7, 0), (0, 7)])
def test_an_edited_task_is_another_task(tmp_path, monkeypatch, edit):
    def write(own, imported):
        (tmp_path / "sums.py").write_text(SUMS % own)
        (tmp_path / "sums_extra.py").write_text(f"EXTRA = {imported}")
        return get_task("sums:t").problem({"a": 1, "b": 1}).answer

    monkeypatch.chdir(tmp_path)
    assert write(0, 0) == "2"
    first = train(SMALL, "out", tasks="sums:t", updates=2)
    assert train(SMALL, "out", tasks="sums:t", updates=2).equals(first)
    assert write(*edit) == "9"
    with pytest.raises(InputError, match="differs in its problems"):
        train(SMALL, "out", tasks="sums:t", updates=2)


def test_a_changed_backbone_is_another_run(tmp_path, backbone):
    recipe = SMALL | {"model": None, "backbone": backbone, "updates": 2}
    train(recipe, tmp_path / "out")
    scratch_model(
        [*get_task("balls").texts(), "<"], layers=2, width=16, heads=2
    ).lm.save_pretrained(backbone)
    with pytest.raises(InputError, match="differs in its starting weights"):
        train(recipe, tmp_path / "out")


def test_a_run_of_the_release_is_recognised_by_its_recipe(tmp_path):
    shutil.copytree(data_path("models", "tiny-natural"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "log.csv").write_text("update,accuracy\n900,1.0\n")
    before = files(tmp_path)
    assert train("tiny-natural", tmp_path)["update"].tolist() == [900]
    with pytest.raises(InputError, match="differs in its model"):
        train("tiny-natural", tmp_path, model={})
    assert files(tmp_path) == before


def test_the_step_head_leaves_out_the_last_step_unless_told():
    for told, names in [({}, ["P"]), ({"teach_last_step": True}, ["P", "answer"])]:
        run = start_run(read_recipe(SMALL, step_weight=1, **told), "cpu")
        results = {str(p.values[name]) for p in run.data.sample for name in names}
        assert run.head.classes.keys() == results and run.head.last_step == bool(told)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("step_weight", [0, 1])
def test_a_run_from_before_teach_last_step_taught_it(tmp_path, finished, step_weight):
    lessons = [{"patch": {"segment": "latent"}, "transfer": 1.0}]
    recipe = SMALL | {"updates": 1, "step_weight": step_weight, "interchange": lessons}
    train(recipe, tmp_path, teach_last_step=True)
    (tmp_path / ".scit-files.json").unlink()
    about = json.loads((tmp_path / "scit.json").read_text())
    stored = about["record"]["recipe"]
    del stored["teach_last_step"], stored["losses"]
    stored["interchange"] = lessons
    (tmp_path / "scit.json").write_text(json.dumps(about))
    if not finished:
        for name in ("scit.json", "model.safetensors", "tokenizer.json"):
            (tmp_path / name).unlink()
        begun = stored | {"inputs": about["record"]["inputs"]}
        (tmp_path / "recipe.json").write_text(json.dumps(begun))
    if step_weight:
        with pytest.raises(InputError, match="Set teach_last_step: true"):
            train(recipe, tmp_path)
    assert len(train(recipe, tmp_path, teach_last_step=bool(step_weight))) == 1


def test_latents_that_die_are_logged_and_reported(tmp_path, monkeypatch, caplog):
    update = training.take_update

    def killing(run, number):
        terms = update(run, number)
        if number >= 2:
            torch.nn.init.zeros_(run.model.projection[1].weight)
        return terms

    monkeypatch.setattr(training, "take_update", killing)
    monkeypatch.setattr(training, "_FIRST_UPDATES", 1)
    log = train(SHORT, tmp_path / "dying", init="tiny-chain", tasks="chain", updates=8)
    assert log["latent_spread"].gt(0.05).tolist() == [True, False, False, False]
    assert [message.partition(":")[0] for message in caplog.messages] == ["Update 4", "Update 8"]
    assert "do not depend on the problem" in caplog.text
    caplog.clear()
    assert train(SMALL, tmp_path / "pause", objective="pause", updates=1)["latent_spread"][0] == 0
    assert not caplog.messages


@pytest.mark.parametrize("room", [20_000, 100_000])  # too little for the weights; for the moments
def test_a_write_that_fails_is_one_line_and_the_run_resumes(tmp_path, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(InputError, match="Cannot write to .*File too large.*Make room"):
            train(SMALL, tmp_path, keep_every=2, updates=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert train(SMALL, tmp_path, keep_every=2, updates=2)["update"].tolist() == [2]


def test_earlier_stages_are_mixed_in_at_their_share():
    recipe = read_recipe({"objective": "coconut", "updates": 800, "earlier_stages": 0.3})
    for update, now, earlier in [(50, 0, []), (250, 2, [0, 1]), (700, None, [0, 1, 2, 3])]:
        rng = random.Random(0)
        taught = Counter(_stage_taught(recipe, 6, update, rng) for _ in range(4000))
        shares = {now: 0.7 if earlier else 1} | {k: 0.3 / len(earlier) for k in earlier}
        assert {k: n / 4000 for k, n in taught.items()} == pytest.approx(shares, abs=0.025)


def test_only_the_adapters_dropout_is_on(backbone):
    def twice(dropout):
        recipe = SMALL | {"model": None, "backbone": backbone, "lora": {"dropout": dropout}}
        run = start_run(read_recipe(recipe, learning_rate=0.1), "cpu")
        take_update(run, 0)
        problems = run.data.sample[:4]
        return {losses(run.model, problems, "answer")["answer"].item() for _ in range(2)}

    assert (len(twice(0)), len(twice(0.5))) == (1, 2)


def test_positions_follow_from_the_data(tmp_path):
    rows = ({"question": "a " * 300 + str(i), "answer": 1} for i in range(40))
    (tmp_path / "long.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = SMALL | {"tasks": None, "data": str(tmp_path / "long.jsonl"), "updates": 2}
    train(recipe, tmp_path / "out")
    assert 310 < scit.load(tmp_path / "out").context < 512
    with pytest.raises(InputError, match="positions of the model's 256"):
        (tmp_path / "long.jsonl").write_text(
            "\n".join(
                json.dumps({"question": "red " * 300 + str(i), "answer": 1}) for i in range(40)
            )
        )
        train(recipe, tmp_path / "short", model=None, init="tiny-natural")


def benchmark_item(kind, i):
    """A question in a benchmark's published form. Every one has the same answer."""
    sums, fact = f"Ann is {i}. What is 1.5 * 3?", f"Sue is a zorp{i}."
    return {
        "gsm8k.jsonl": {"question": sums, "answer": "It is <<1.5*3=4.5>>4.5.\n#### 4.5"},
        "aug.txt": f"{sums}||<<1.5*3=4.5>> #### 4.5",
        "svamp.json": {"Body": fact, "Question": sums, "Equation": "( 1.5 * 3.0 )", "Answer": 4.5},
        "prosqa.json": {
            "question": f"{fact} Every zorp{i} is a wug. Is Sue a wug or dax?",
            "steps": [fact, f"Every zorp{i} is a wug."],
            "answer": "Sue is a wug.",
        },
        "prontoqa.json": {
            "question": f"{fact} Every zorp{i} is red. True or false: Sue is red.",
            "steps": [fact, "Sue is red."],
            "answer": "True",
        },
    }[kind]


@pytest.mark.parametrize(
    "kind", ["gsm8k.jsonl", "aug.txt", "svamp.json", "prosqa.json", "prontoqa.json"]
)
def test_a_benchmark_trains_and_its_right_replies_are_logged_as_right(tmp_path, kind):
    items = [benchmark_item(kind, i) for i in range(60)]
    lines = (item if isinstance(item, str) else json.dumps(item) for item in items)
    (tmp_path / kind).write_text(json.dumps(items) if kind.endswith("json") else "\n".join(lines))
    quick = {"updates": 30, "evaluate_every": 30, "keep_every": 99, "learning_rate": 0.05}
    recipe = SMALL | quick | {"tasks": None, "data": str(tmp_path / kind), "steps": 1}
    assert train(recipe, tmp_path / "out", objective="answer")["accuracy"].tolist() == [1]
