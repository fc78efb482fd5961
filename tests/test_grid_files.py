"""Everything that a grid is refused for, and what its cells are, without starting a kernel."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from notebook_files import write_notebook

from scit.basics import InputError, data_path, read_yaml
from scit.grid import Grid, identity, plan, read_cells, read_grid, run_grid
from scit.grid.cells import write_manifest
from scit.grid.workers import shares, slurm_options, visible_gpus

PARAMETERS = """
%config InlineBackend.figure_format = "svg"
n: Annotated[int, Field(ge=1, le=512)] = 64  # pairs
seed: Seed = 0
rate = 0.1
flag = True
note = ""
layers = (8, 9)
component: Literal["k", "v"] = "v"
steps: int | None = None
anything = None
computed = 2 * n
custom: Unheard[open("ran", "w")] = 3
task = "balls"
pairs: PairsFile | None = None
weights: InputPath | None = None
caption: Text = ""
out = open("ran", "w").name
"""
PAIRS = "recipient_prompt,source_prompt,recipient_answer,counterfactual_answer\n1+2?,3+4?,3,7\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The grid file's folder, which is not the working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study").mkdir()
    write_notebook(tmp_path / "study" / "own.ipynb", PARAMETERS, imports="import scit")
    return tmp_path / "study"


def cells_of(folder, text):
    (folder / "grid.yaml").write_text(f"notebook: own.ipynb\n{text}\n")
    return plan(read_grid(folder / "grid.yaml"), folder / "out")


def identity_of(folder, **parameters):
    return plan(Grid("own.ipynb", parameters, folder=folder), folder / "out")[0].identity


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("rate", "1e-3", 0.001),
        ("rate", "1", 1.0),
        ("seed", "010", 10),
        ("seed", "1_000", 1000),
        ("flag", "no", False),
        ("note", "no", "no"),
        ("note", "010", "010"),
        ("note", "1:30", "1:30"),
        ("note", "2025-01-01", "2025-01-01"),
        ("anything", "1e-3", 0.001),
        ("anything", "{a: [1, x]}", {"a": [1, "x"]}),
        ("steps", "null", None),
        ("layers", "[1, 2, 3]", [1, 2, 3]),
        ("computed", "7", 7),
    ],
)
def test_values_mean_what_they_look_like(folder, name, typed, meant):
    value = cells_of(folder, f"parameters:\n  {name}: {typed}")[0].parameters[name]
    assert value == meant and type(value) is type(meant)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("axis: {seed: [0]}", "Did you mean `axes`"),
        ("parameters: {sead: 1}", "Did you mean `seed`"),
        ("axes: {seeds: [1]}", "Did you mean `seed`"),
        ("axes: {size: {big: {N: 128}}}", "Did you mean `n`"),
        ("parameters: [n]", "must hold lines"),
        ("parameters: {n: 0}", "greater than or equal to 1"),
        ("axes: {n: [1, 513]}", "less than or equal to 512"),
        ("parameters: {n: 1.5}", "valid integer"),
        ("parameters: {n: true}", "must be a number"),
        ("parameters: {n: }", "valid integer"),
        ("parameters: {rate: nan}", "finite"),
        ("parameters: {seed: 1:30}", "valid integer"),
        ("parameters: {note: 1.10}", "quotes"),
        ("parameters: {layers: [a]}", "valid integer"),
        ("parameters: {component: q}", "'k' or 'v'"),
        ("parameters: {custom: x}", "valid integer"),
        ("parameters: {out: here}", "its own `out`"),
        ("parameters: {task: bals}", "Unknown task"),
        ("parameters: {pairs: absent.csv}", "no file or folder"),
        ("axes: {seed: 3}", "needs a list"),
        ("axes: {seed: []}", "needs a list"),
        ("axes: {seed: [1, 01]}", "are the same"),
        ("axes: {size: {a: {n: 64}, b: {}}}", "are the same"),
        ("axes: {size: {big: 128}}", "give a label its parameters"),
        ("axes: {size: [{n: 1, seed: 1}]}", "several parameters"),
        ("axes: {n: [1], size: {big: {n: 2}}}", "both set `n`"),
        ("axes: {n: [1]}\nparameters: {n: 2}", "both a fixed parameter and an axis"),
        ("axes:\n  n: [1]\n  n: [2]", 'duplicate key "n"'),
        ("axes: {n: [1", "Cannot read"),
    ],
)
def test_a_mistake_is_one_line(folder, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        cells_of(folder, text)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "content", ["", "not json", "[]", "{}", '{"nbformat": 4}', '{"nbformat": 9, "cells": []}']
)
def test_a_damaged_notebook_is_refused(folder, content):
    (folder / "own.ipynb").write_text(content)
    with pytest.raises(InputError, match="Cannot read the notebook"):
        cells_of(folder, "")


def test_a_notebook_needs_a_parameters_cell(folder):
    nbformat.write(nbformat.v4.new_notebook(), folder / "own.ipynb")
    with pytest.raises(InputError, match="0 cells tagged"):
        cells_of(folder, "")


@pytest.mark.parametrize("name", ["absent.ipynb", "absent", None])
def test_an_unknown_notebook_is_refused(folder, name):
    with pytest.raises(InputError, match="(?i)no notebook|no experiment|needs one notebook"):
        plan(Grid(name, folder=folder), folder / "out")


def test_checking_runs_no_code_and_writes_nothing(folder):
    cells_of(folder, "axes: {seed: [0, 1]}")
    with pytest.raises(InputError):
        run_grid(Grid("own.ipynb", axes={"n": [1, 0]}, folder=folder), folder / "out")
    assert {path.name for path in folder.parent.rglob("*")} == {"study", "own.ipynb", "grid.yaml"}


def test_the_size_limit_is_exact_and_needs_no_expansion():
    Grid("own.ipynb", axes={"n": range(1000), "seed": range(100)})
    for sizes in ([100_001], [10**6] * 8):
        with pytest.raises(InputError, match="limit is 100,000"):
            Grid("own.ipynb", axes={f"axis{i}": range(size) for i, size in enumerate(sizes)})


def test_labelled_groups_are_crossed_with_lists(folder):
    text = "parameters: {rate: 0.5}\naxes:\n  size: {s: {n: 1}, l: {n: 2, rate: 2}}\n  seed: [3, 4]"
    cells = cells_of(folder, text)
    assert [(*c.axes.values(), c.parameters["n"], c.parameters["rate"]) for c in cells] == [
        ("s", 3, 1, 0.5),
        ("s", 4, 1, 0.5),
        ("l", 3, 2, 2.0),
        ("l", 4, 2, 2.0),
    ]


def test_identity_follows_sources_but_not_outputs(folder):
    first = identity_of(folder)
    notebook = nbformat.read(folder / "own.ipynb", 4)
    notebook.cells[0].outputs = [nbformat.v4.new_output("stream", text="hello")]
    notebook.cells[0].execution_count, notebook.cells[0].id = 7, "renamed"
    nbformat.write(notebook, folder / "own.ipynb")
    assert identity_of(folder) == first == identity_of(folder, n=64, rate="1e-1")
    notebook.cells[0].source += "\nimport math"
    nbformat.write(notebook, folder / "own.ipynb")
    edited = identity_of(folder)
    assert len({first, edited, identity_of(folder, n=65)}) == 3


def test_identity_follows_an_edit_to_the_library(folder, monkeypatch):
    first, files = identity_of(folder), identity.resources.files
    copy = shutil.copytree(files("scit"), folder.parent / "library")
    monkeypatch.setattr(identity, "resources", SimpleNamespace(files=lambda _: copy))
    assert identity_of(folder) == first
    with (copy / "questions" / "carrier_rules.py").open("a") as source:
        source.write("FLOOR = 0.7\n")
    assert identity_of(folder) != first


def test_an_own_task_is_checked_without_touching_this_process(folder):
    (folder / "words.py").write_text("NAME = 'coins'")
    source = "import scit, words\nprint('[hello', end='')\nmine = scit.get_task(words.NAME)"
    (folder / "mine.py").write_text(source)
    path, first = list(sys.path), identity_of(folder, task="mine:mine")
    assert sys.path == path and not {"mine", "words"} & set(sys.modules)
    (folder / "words.py").write_text("NAME = 'books' # another")
    assert identity_of(folder, task="mine:mine") != first
    (folder / "words.py").write_text("NAME = 1 / 0")
    with pytest.raises(InputError, match="ZeroDivisionError"):
        identity_of(folder, task="mine:mine")


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        (
            "setup",
            "module load cuda\n[ -f env ] && . env",
            ["module load cuda", "[ -f env ] && . env"],
        ),
        ("setup", "[module load cuda, source env]", ["module load cuda", "source env"]),
        ("setup", ["module load cuda"], ["module load cuda"]),
        ("srun_args", "--cpu-bind=none -v", ["--cpu-bind=none", "-v"]),
        ("use_srun", "False", False),
        ("exclusive", "true", True),
        ("exclusive", "user", "user"),
        ("exclusive", "false", None),
        ("additional_parameters", "{licenses: matlab}", {"licenses": "matlab"}),
        ("time", "90", 90),
        ("time", "1:30:00", "1:30:00"),
        ("nodelist", "gpu[1-4]", "gpu[1-4]"),
    ],
)
def test_slurm_options_get_the_type_that_submitit_expects(name, typed, meant):
    assert slurm_options({name: typed}).get(name) == meant


@pytest.mark.parametrize(
    ("parameters", "file", "counts"),
    [
        ({"note": "data.csv"}, "data.csv", True),
        ({"anything": {"files": ["data.csv"]}}, "data.csv", True),
        ({"pairs": "data.csv"}, "data.csv", True),
        ({"weights": "run"}, "run/deep/config.json", True),
        ({"note": "run"}, "run/model.safetensors", True),
        ({"note": "logs"}, "logs/today.txt", False),
        ({"note": "."}, "model.pt", False),
        ({"caption": "data.csv"}, "data.csv", False),
    ],
)
def test_identity_follows_the_content_of_inputs(folder, parameters, file, counts):
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    (folder / file).write_text(PAIRS)
    first = identity_of(folder, **parameters)
    assert identity_of(shutil.copytree(folder, folder.parent / "moved"), **parameters) == first
    (folder / file).write_text(PAIRS.replace("3+4?,3,7", "4+4?,3,8"))
    assert (identity_of(folder, **parameters) != first) == counts


def test_a_remembered_hash_is_dropped_when_only_the_change_time_tells(folder, monkeypatch):
    weights, grid = folder / "w.bin", Grid("own.ipynb", {"weights": "w.bin"}, folder=folder)
    weights.write_bytes(b"first")
    written = weights.stat()
    monkeypatch.setattr(identity.time, "time_ns", lambda: written.st_ctime_ns)
    assert not identity.prepare(grid, folder / "out").hashes
    monkeypatch.setattr(identity.time, "time_ns", lambda: written.st_ctime_ns + 10**10)
    hashes = identity.prepare(grid, folder / "out").hashes
    write_manifest(folder / "out", [], dict.fromkeys(hashes, "remembered"))
    assert plan(grid, folder / "out")[0].inputs["weights"] == {"w.bin": "remembered"}
    while weights.stat().st_ctime_ns == written.st_ctime_ns:
        weights.write_bytes(b"other")
        os.utime(weights, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert plan(grid, folder / "out")[0].inputs["weights"] != {"w.bin": "remembered"}


@pytest.mark.parametrize("model", ["copy", "copy/model.safetensors"])
def test_a_model_is_identified_by_every_file_that_load_reads(folder, monkeypatch, model):
    write_notebook(folder / "own.ipynb", "model = 'tiny-latent-tail'", imports="import scit")
    copy = shutil.copytree(data_path("models", "tiny-latent-tail"), folder / "copy")
    monkeypatch.setattr(identity.time, "time_ns", lambda: 2**63)
    grid = Grid("own.ipynb", {"model": model}, folder=folder)
    first = identity.prepare(grid, folder / "out")
    write_manifest(folder / "out", [], first.hashes)
    bundled = cells_of(folder, "")[0].inputs["model"]["tiny-latent-tail"]
    assert first.hashes and first.jobs[0].cell.inputs["model"][model] == bundled
    (copy / "training.log").write_text("step 1")
    seen = [identity_of(folder, model=model)]
    for name in ("tokenizer.json", "scit.json", "model.safetensors"):
        with (copy / name).open("a") as file:
            file.write(" ")
        seen.append(identity_of(folder, model=model))
    assert seen[0] == first.jobs[0].cell.identity and len(set(seen)) == 4
    with pytest.raises(InputError, match="tiny-latent-tail"):
        identity_of(folder, model="tiny-latent-tale")


def test_paths_start_beside_the_grid_and_then_in_the_working_directory(folder):
    grid = Grid("own.ipynb", {"weights": "w.bin"}, folder=folder)
    (folder.parent / "w.bin").write_text("far")
    far = identity.prepare(grid, folder / "out").jobs[0]
    (folder / "w.bin").write_text("near")
    near = identity.prepare(grid, folder / "out").jobs[0]
    assert far.injected == {"weights": str(folder.parent / "w.bin")}
    assert near.injected == {"weights": "w.bin"} and near.cell.identity != far.cell.identity


def test_a_bad_pairs_file_is_refused(folder):
    (folder / "pairs.csv").write_text("question,answer\n1+2?,3\n")
    with pytest.raises(InputError, match="recipient_prompt"):
        identity_of(folder, pairs="pairs.csv")


def test_a_recipe_is_identified_by_its_settings_and_data(folder):
    write_notebook(folder / "own.ipynb", "recipe: RecipeFile = 'tiny-latent-tail'")
    settings = read_yaml(data_path("recipes", "tiny-latent-tail.yaml"))
    settings = {**settings, "tasks": None, "data": "rows.jsonl"}
    seen = []
    for comment, seed, rows in [("", 1, "a"), ("# tidied", 1, "a"), ("", 2, "a"), ("", 1, "b")]:
        (folder / "r.yaml").write_text(json.dumps(settings | {"seed": seed}) + "\n" + comment)
        (folder / "rows.jsonl").write_text(rows)
        seen.append(identity_of(folder, recipe="r.yaml"))
    assert seen[0] == seen[1] and len({*seen, identity_of(folder)}) == 4
    with pytest.raises(InputError, match="no recipe"):
        identity_of(folder, recipe="absent")


def test_task_means_nothing_in_a_notebook_without_scit(folder):
    write_notebook(folder / "own.ipynb", "task = 'sst2'\nmodel = 'resnet'")
    assert cells_of(folder, "")[0].inputs == {}


def test_folder_names_are_safe_and_distinct(folder):
    notes = ["../../up", "a/b", "a\\b", "a b", "A b", "$(x)", "\n", "é", "字", "x" * 999, "", "\0"]
    cells = plan(Grid("own.ipynb", axes={"note": notes}, folder=folder), folder / "out")
    names = [cell.folder.name for cell in cells]
    assert len({name.lower() for name in names}) == len(notes)
    assert {cell.folder.parent for cell in cells} == {folder / "out" / "cells"}
    assert all(
        len(name) < 128 and name.replace("=", "").replace("-", "").isascii() for name in names
    )
    assert not set("".join(names)) & set("/\\ $()\n\0")


def test_a_store_is_read_only_if_it_is_ours(folder):
    with pytest.raises(InputError, match="No grid has run"):
        read_cells(folder)
    for content, message in [("[1", "not a list of cells"), (json.dumps({"format": 2}), "Upgrade")]:
        (folder / "cells.json").write_text(content)
        with pytest.raises(InputError, match=message):
            read_cells(folder)


def test_a_folder_with_other_results_is_refused(folder):
    (folder / "report.html").write_text("a verdict")
    grid = Grid("own.ipynb", folder=folder)
    with pytest.raises(InputError, match="scit did not write it"):
        run_grid(grid, folder, overwrite=True)
    with pytest.raises(InputError, match="Not a directory"):
        run_grid(replace(grid, parameters={"n": 1}), folder / "report.html")


@pytest.mark.parametrize("options", [{"workers": 0}, {"executor": "pbs"}, {"slurm": {"time": 5}}])
def test_bad_options_are_refused(folder, options):
    with pytest.raises(InputError):
        run_grid(Grid("own.ipynb", folder=folder), folder / "out", **options)
    assert not (folder / "out").exists()


@pytest.mark.parametrize(
    ("workers", "cells", "cores", "gpus", "threads", "devices"),
    [
        (None, 99, 4, [], 1, [None] * 4),
        (None, 99, 32, [], 4, [None] * 8),
        (None, 1, 32, [], 32, [None]),
        (3, 99, 8, [], 2, [None] * 3),
        (9, 99, 2, [], 1, [None] * 2),
        (None, 99, 16, ["4", "6"], 8, ["4", "6"]),
        (4, 99, 16, ["4", "6"], 4, ["4", "6", "4", "6"]),
        (None, 1, 16, ["4", "6"], 16, ["4,6"]),
    ],
)
def test_workers_share_the_machine(monkeypatch, workers, cells, cores, gpus, threads, devices):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    split = shares(workers, cells, cores, gpus)
    assert [share.get("CUDA_VISIBLE_DEVICES") for share in split] == devices
    assert {share["OMP_NUM_THREADS"] for share in split} == {str(threads)}


@pytest.mark.parametrize(("listed", "gpus"), [("", []), ("-1", []), ("3,1", ["3", "1"])])
def test_hidden_gpus_stay_hidden(monkeypatch, listed, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_gpus() == gpus


def test_a_cell_loads_the_hub_commit_that_it_records(folder, monkeypatch):
    commits = {None: "a" * 40}
    listing = lambda repo, revision: (commits.get(revision, revision), ["x.safetensors"], None)  # noqa: E731
    monkeypatch.setattr("scit.locations._hub_listing", listing)
    cell = "model = 'some/model'\nrecipe = 'r.yaml'"
    write_notebook(folder / "own.ipynb", cell, imports="import scit")
    (folder / "r.yaml").write_text("backbone: some/base")
    [job] = identity.prepare(Grid("own.ipynb", folder=folder), folder / "out").jobs
    assert job.injected["model"] == "some/model@" + job.cell.inputs["model"]["some/model"]
    assert all(identity.current(name) == before for name, before in job.stamps.items())
    commits[None] = "b" * 40
    assert identity.current("hub:some/base") != job.stamps["hub:some/base"]


def test_a_grid_names_its_notebook_and_sets_what_has_no_default(folder):
    (folder / "grid.yaml").write_text("axes: {seed: [0]}")
    with pytest.raises(InputError, match="names no notebook"):
        read_grid(folder / "grid.yaml")
    write_notebook(folder / "own.ipynb", "size: int\nwork: WorkFolder")
    with pytest.raises(InputError, match="no default for `size`"):
        identity_of(folder)
    with pytest.raises(InputError, match="its own `work`"):
        identity_of(folder, size=1, work="here")


@pytest.mark.parametrize(
    ("notebook", "parameters", "message"),
    [
        ("carrier", {"floor": 0.2}, "must lie below the floor"),
        ("carrier", {"latent": "sotf"}, "sotf"),
        ("carrier", {"model": "tiny-chain"}, "vocabulary lacks"),
        ("usage", {"steps": -1}, "steps is -1"),
        ("usage", {"backbone": "gpt2"}, "backbone does not apply"),
        ("heads", {"layers": [9]}, "Layer 9"),
        ("wired", {"kinds": ["shiftd"]}, "No wired model"),
        ("training", {"changes": {"epochs": 3}}, "no such key"),
        ("training", {"objective": "coconut", "steps": 3}, "multiple of latents_per_stage"),
        ("training_curves", {"recipe": "tiny-steps", "task": "balls"}, "vocabulary lacks"),
        ("usage", {"problems": "zebras.jsonl"}, "vocabulary lacks"),
        ("training", {"recipe": "tiny-hops", "objective": "pause"}, "neither pause nor coconut"),
    ],
)
def test_a_grid_whose_every_cell_would_fail_is_refused(folder, notebook, parameters, message):
    (folder / "zebras.jsonl").write_text('{"question": "How many zebras?", "answer": 2}')
    grid = Grid(notebook, parameters, {"seed": [0, 1]}, folder)
    for attempt in (plan, run_grid):
        with pytest.raises(InputError, match=f"Every cell would fail.*{message}"):
            attempt(grid, folder / "out")
    assert not (folder / "out").exists()


def test_a_dry_run_computes_a_loss_of_the_users(folder):
    (folder / "terms.py").write_text("def whole(batch):\n    return batch.latents")
    grid = Grid("training_curves", {"losses": {"terms:whole": 1}}, folder=folder)
    with pytest.raises(InputError, match=r"Every cell would fail.*terms:whole.*its mean"):
        plan(grid, folder / "out")
    assert "terms" not in sys.modules


def test_a_dry_run_marks_the_cells_that_would_fail(folder):
    cells = plan(Grid("carrier", axes={"floor": [0.2, 0.9]}), folder / "out")
    assert "below the floor" in cells[0].error and cells[1].error is None


def test_a_model_function_is_identified_by_what_it_returns(folder):
    shutil.copytree(data_path("models", "tiny-natural"), folder / "weights")
    (folder / "mine.py").write_text("import scit\ndef build():\n    return scit.load('weights')")
    grid = Grid("usage", {"model": "mine:build"}, folder=folder)
    [first] = plan(grid, folder / "out")
    shutil.copy(data_path("models", "tiny-latent-tail", "model.safetensors"), folder / "weights")
    assert plan(grid, folder / "out")[0].identity != first.identity
    assert "mine" not in sys.modules


def test_windows_is_told_what_to_do(folder, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    for attempt in (plan, run_grid):
        with pytest.raises(InputError, match="WSL"):
            attempt(Grid("own.ipynb", folder=folder), folder / "out")


def test_a_released_grid_opens():
    cells = read_cells(Path(__file__).parent / "fixtures" / "grid-v1")
    assert [cell.status for cell in cells] == ["done", "done"]
    assert all(cell.provenance["versions"]["scit"] == "0.1.0" for cell in cells)
