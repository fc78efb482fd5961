"""Grids with real kernels: killed, interrupted, failing, out of disk, and run twice at once."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import nbformat
import psutil
import pytest
from notebook_files import write_notebook

from scit.basics import InputError
from scit.grid import Grid, plan, read_cells, run_grid
from scit.grid.workers import _container_cores, usable_cores

IMPORTS = "import json, os, subprocess, time\nfrom pathlib import Path"
# A cell notes each start, writes half of its result, and waits while its `hold` file exists.
SQUARE = """
with open("starts", "a") as starts:
    print(x, file=starts)
Path(out, "square").write_text("half")
if Path(f"hold-{x}").exists():
    child = subprocess.Popen(["sleep", "600"])
    Path("pids").write_text(json.dumps([os.getppid(), os.getpid(), child.pid]))
    Path("pids").rename("held")
    while Path(f"hold-{x}").exists():
        time.sleep(0.05)
    child.kill()
Path(out, "square").write_text(str(x * x))
"""
RUN = """
from scit.grid import Grid, run_grid
cells = run_grid(Grid("own.ipynb", axes={"x": [2, 3]}), "out", workers=1)
raise SystemExit(any(cell.status != "done" for cell in cells))
"""


def grid_of(folder, code=SQUARE, cell="x = 0", **axes):
    write_notebook(folder / "own.ipynb", f"{cell}\nout = '.'", code, imports=IMPORTS)
    return Grid("own.ipynb", axes=axes, folder=folder)


def squares(out):
    return [(c.folder / "square").read_text() for c in read_cells(out) if c.status == "done"]


def starts(folder):
    return (folder / "starts").read_text().split()


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def running(folder, script=RUN):
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    command = [sys.executable, "-c", prelude + script]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def held(folder):
    """The worker, kernel and subprocess of the cell that is waiting."""
    wait_for((folder / "held").exists)
    return json.loads((folder / "held").read_text())


def test_a_killed_grid_resumes_and_leaves_no_kernel(tmp_path):
    grid, out = grid_of(tmp_path, x=[2, 3]), tmp_path / "out"
    (tmp_path / "hold-3").touch()
    with running(tmp_path) as process:
        pids = held(tmp_path)
        process.kill()
        wait_for(lambda: not any(map(alive, pids)))
    assert [cell.status for cell in plan(grid, out)] == ["done", "missing"]
    (tmp_path / "hold-3").unlink()
    (out / ".scratch" / f"{'a' * 16}-{'b' * 8}").mkdir()  # left by a power cut
    (out / ".scratch" / "my-notes").mkdir()
    assert run_grid(grid, out) == run_grid(grid, out) == read_cells(out)
    assert squares(out) == ["4", "9"] and starts(tmp_path) == ["2", "3", "3"]
    assert [path.name for path in out.glob(".scratch/*-*")] == ["my-notes"]


def test_ctrl_c_returns_only_when_the_kernel_is_gone(tmp_path):
    grid_of(tmp_path)
    (tmp_path / "hold-2").touch()
    with running(tmp_path) as process:
        pids = held(tmp_path)
        process.send_signal(signal.SIGINT)
        assert process.wait() != 0 and not any(map(alive, pids))
    assert [cell.status for cell in read_cells(tmp_path / "out")] == ["missing", "missing"]
    assert not list(tmp_path.rglob("square")) and starts(tmp_path) == ["2"]


def test_two_runs_on_one_folder_do_each_cell_once(tmp_path):
    grid_of(tmp_path)
    (tmp_path / "hold-2").touch()
    with running(tmp_path) as first:
        held(tmp_path)
        with running(tmp_path) as second:
            assert "Another run" in second.stderr.readline()
            (tmp_path / "hold-2").unlink()
            assert first.wait() == second.wait() == 0
        assert first.stderr.read() == ""
    assert squares(tmp_path / "out") == ["4", "9"] and starts(tmp_path) == ["2", "3"]


def test_failed_cells_keep_their_error_and_are_tried_again(tmp_path):
    code = SQUARE + "if x == 1: os._exit(9)\nassert x != 2 or Path('mended').exists(), 'too even'"
    grid, out = grid_of(tmp_path, code, x=[1, 2, 3]), tmp_path / "out"
    died, raised, done = cells = run_grid(grid, out)
    assert [cell.status for cell in read_cells(out)] == ["failed", "failed", "done"]
    assert "kernel died" in died.error and raised.error == "AssertionError: too even"
    for cell in (died, raised):
        assert {path.name for path in cell.folder.iterdir()} == {"cell.json", "notebook.ipynb"}
    kept = nbformat.read(raised.folder / "notebook.ipynb", 4)
    assert kept.cells[-1].outputs[-1].evalue == "too even" and read_cells(out) == cells
    (tmp_path / "mended").touch()
    (raised.folder / "notes.txt").write_text("mine")
    mended = run_grid(replace(grid, axes={"x": [2, 3]}), out)
    assert squares(out) == ["4", "9"] and mended[1] == done
    assert [path.read_text() for path in out.glob("cells/*.kept.*/*")] == ["mine"]


def test_a_killed_worker_shows_as_failed(tmp_path):
    grid = grid_of(tmp_path, "os.kill(os.getppid(), 9)")
    (cell,) = run_grid(grid, tmp_path / "out")
    assert "killed by signal 9" in cell.error and read_cells(tmp_path / "out") == [cell]


def test_a_changed_checkpoint_is_never_served_its_old_result(tmp_path):
    code = "Path(out, 'square').write_text(Path(weights).read_text())"
    grid, out = grid_of(tmp_path, code, "weights = 'model.pt'"), tmp_path / "out"
    (tmp_path / "model.pt").write_text("old")
    (old,) = run_grid(grid, out)
    (tmp_path / "model.pt").write_text("new")
    assert plan(grid, out)[0].status == "missing"
    run_grid(grid, out)
    assert squares(out) == ["new"] and (old.folder / "square").read_text() == "old"
    (tmp_path / "model.pt").write_text("old")
    assert run_grid(grid, out) == [old]


def test_an_edited_module_renews_the_cells_that_ran_it(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/helper.py").write_text("from deeper import VALUE")
    deeper, out = tmp_path / "lib/deeper.py", tmp_path / "out"
    deeper.write_text("VALUE = 1")
    code = """
import sys
sys.path.append("lib")
Path(out, "square").write_text(str(__import__("helper").VALUE if x else 0))
"""
    grid = grid_of(tmp_path, code, x=[0, 1])
    run_grid(grid, out)
    deeper.write_text("VALUE = 200")
    assert [cell.status for cell in plan(grid, out)] == ["done", "missing"]
    run_grid(grid, out)
    assert squares(out) == ["0", "200"]
    deeper.write_text("VALUE = 1")
    moved = tmp_path.rename(tmp_path.with_name(f"{tmp_path.name}-moved"))
    undone = plan(replace(grid, folder=moved), moved / "out")
    assert [(cell.folder / "square").read_text() for cell in undone] == ["0", "1"]


def test_a_module_edited_during_the_run_mixes_no_versions(tmp_path):
    (tmp_path / "helper.py").write_text("VALUE = 1")
    code = """
import helper
Path(out, "square").write_text(str(helper.VALUE))
if x:
    Path("helper.py").write_text("VALUE = 200")
"""
    cells = run_grid(grid_of(tmp_path, code, x=[0, 1]), tmp_path / "out", workers=1)
    assert [cell.status for cell in cells] == ["missing", "failed"]
    assert "helper.py changed" in cells[1].error and squares(tmp_path / "out") == []


def test_a_work_folder_outlives_a_kill_but_not_an_edit(tmp_path):
    (tmp_path / "helper.py").write_text("VALUE = 1")
    code = """
import helper
with open(Path(work, "attempts"), "a") as attempts:
    print(helper.VALUE, file=attempts)
if Path("kill").exists():
    Path("kill").unlink()
    os.kill(os.getppid(), 9)
    os._exit(1)
Path(out, "square").write_text(Path(work, "attempts").read_text())
"""
    grid = grid_of(tmp_path, code, cell="work: 'WorkFolder' = '.'")
    for value in ("1", "22"):
        (tmp_path / "helper.py").write_text(f"VALUE = {value}")
        (tmp_path / "kill").touch()
        assert run_grid(grid, tmp_path / "out")[0].status == "failed"
    run_grid(grid, tmp_path / "out")
    assert squares(tmp_path / "out") == ["22\n22\n"]
    assert not (tmp_path / "out/unfinished").exists()


def test_a_checkpoint_replaced_during_the_run_fails_the_cell(tmp_path):
    grid = grid_of(tmp_path, "Path(weights).write_text('retrained')", "weights = 'model.pt'")
    (tmp_path / "model.pt").write_text("old")
    (cell,) = run_grid(grid, tmp_path / "out")
    assert cell.status == "failed" and "changed while the grid ran" in cell.error


# A process that runs this finds the disk full whenever it flushes a file.
FULL_DISK = """
import errno, os
def fsync(descriptor):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
os.fsync = fsync
"""


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    grid, out = grid_of(tmp_path, x=[2]), tmp_path / "out"
    run_grid(grid, out)
    larger = replace(grid, axes={"x": [2, 3]})
    with monkeypatch.context() as full:
        (tmp_path / "site").mkdir()
        (tmp_path / "site" / "sitecustomize.py").write_text(FULL_DISK)
        full.syspath_prepend(tmp_path / "site")
        cells = run_grid(larger, out)
        assert cells[1].status == "failed" and "No space left" in cells[1].error
        assert squares(out) == ["4"] and len(list(out.rglob("square"))) == 1
        full.setattr(os, "fsync", os.fsync)
        exec(FULL_DISK, {})
        with pytest.raises(InputError, match="No space left"):
            run_grid(larger, out)
    run_grid(larger, out)
    assert squares(out) == ["4", "9"]


def test_another_grid_needs_overwrite_and_deletes_nothing(tmp_path):
    grid, out = grid_of(tmp_path, x=[2]), tmp_path / "out"
    (first,) = run_grid(grid, out)
    other = replace(grid, axes={"x": [5]})
    with pytest.raises(InputError, match="x=2.*--overwrite"):
        run_grid(other, out)
    assert squares(out) == ["4"]
    run_grid(other, out, overwrite=True)
    assert squares(out) == ["25"] and (first.folder / "square").read_text() == "4"
    moved = out.rename(tmp_path / "moved")
    run_grid(replace(grid, axes={"size": {"small": {"x": 2}, "large": {"x": 5}}}), moved)
    assert squares(moved) == ["4", "25"] and starts(tmp_path) == ["2", "5"]


def test_text_stays_text(tmp_path):
    folder = tmp_path / "a {b} 'c' \"d\" $e %j é"
    folder.mkdir()
    words = [
        '"; 1/0 #',
        "'''",
        "\\",
        "a\nb\r",
        "{pm.run_uuid}",
        "$HOME",
        "%time",
        "字😀",
        "None",
        "",
    ]
    code = "print(out)\nPath(out, 'words').write_text(json.dumps(words))"
    grid = grid_of(folder, code, "words = ['']", words=[words])
    (cell,) = run_grid(grid, folder / "out")
    assert json.loads((cell.folder / "words").read_text()) == words
    assert ".scratch" not in (cell.folder / "notebook.ipynb").read_text()
    notebook = nbformat.read(cell.folder / "notebook.ipynb", 4)
    assert notebook.cells[-1].outputs[0].text == f"{cell.folder}\n"
    injected = {}
    exec(notebook.cells[2].source, {}, injected)
    assert injected == {"words": words}


def test_kernels_get_their_share_of_the_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("scit.grid.workers.usable_cores", lambda: 6)
    code = """
share = os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]
Path(out, "square").write_text(" ".join(share))
"""
    cells = run_grid(grid_of(tmp_path, code, x=[0, 1]), tmp_path / "out")
    assert squares(tmp_path / "out") == ["5 3", "7 3"] and 1 <= usable_cores() <= os.cpu_count()
    assert cells[1].provenance["gpus"] == "7" and "scit" in cells[1].provenance["versions"]


def test_an_own_task_is_found_by_the_kernel_and_joins_the_identity(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study").mkdir()
    module = tmp_path / "own_tasks.py"
    module.write_text("from scit.pairs.tasks import get_task\nmine = get_task('coins')\n")
    code = (
        "from scit.pairs.tasks import get_task\nPath(out, 'square').write_text(get_task(task).name)"
    )
    grid = grid_of(tmp_path / "study", code, "task = 'own_tasks:mine'")
    run_grid(grid, "out")
    assert squares("out") == ["own_tasks:mine"]
    module.write_text(module.read_text().replace("coins", "books"))
    assert plan(grid, "out")[0].status == "missing"


# Runs task 0 of an array here, and loses task 1 as a failed node would.
SBATCH = """#!/bin/sh
cp "$1" submitted.sh
SLURM_JOB_ID=70 SLURM_ARRAY_JOB_ID=70 SLURM_ARRAY_TASK_ID=0 bash submitted.sh >task.log 2>&1 &
echo Submitted batch job 70
"""
SACCT = "#!/bin/sh\nprintf 'JobID|State|NodeList\\n70_0|RUNNING|a\\n70_1|NODE_FAIL|b\\n'"


def test_a_pretend_slurm_gets_its_options_and_a_lost_task_fails(tmp_path, monkeypatch):
    for name, script in {"sbatch": SBATCH, "srun": "#!/bin/sh\nexit 1", "sacct": SACCT}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("submitit.Job._results_timeout_s", 0)
    monkeypatch.chdir(tmp_path)
    grid = grid_of(tmp_path, "Path(out, 'square').write_text(os.environ['SAID'])", x=[2, 3])
    options = {"setup": "export SAID='by setup'", "use_srun": "false", "exclusive": "true"}
    done, lost = run_grid(grid, "out", executor="slurm", slurm=options)
    assert done.status == "done" and squares("out") == ["by setup"]
    assert "70_1 ended early" in lost.error and read_cells("out") == [done, lost]
    assert "#SBATCH --exclusive\n" in (tmp_path / "submitted.sh").read_text()


slurm = pytest.mark.skipif(
    not (os.environ.get("SCIT_TEST_SLURM") and shutil.which("sbatch")),
    reason="submits real jobs: set SCIT_TEST_SLURM=1 where sbatch works",
)


@slurm
def test_slurm_runs_a_job_array(tmp_path, monkeypatch):
    monkeypatch.setattr("scit.grid.workers.MAX_ARRAY", 2)
    grid, out = grid_of(tmp_path, SQUARE + "assert x != 4", x=[2, 3, 4]), tmp_path / "o u't"
    with pytest.raises(InputError, match="Slurm did not take"):
        run_grid(grid, out, executor="slurm", slurm={"partition": "no-such-partition"})
    cells = run_grid(grid, out, executor="slurm", slurm={"time": 10})
    assert [cell.status for cell in cells] == ["done", "done", "failed"]
    assert squares(out) == ["4", "9"] and all(cell.provenance["slurm_job"] for cell in cells)


@slurm
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_slurm_cancels_on_ctrl_c_and_outlives_a_kill(tmp_path, how):
    grid, out = grid_of(tmp_path, x=[2, 3]), tmp_path / "out"
    (tmp_path / "hold-2").touch()
    script = RUN.replace("workers=1", "workers=1, executor='slurm', slurm={'time': 10}")
    with running(tmp_path, script) as process:
        pids = held(tmp_path)
        process.send_signal(how)
        process.wait()
    if how == signal.SIGINT:
        wait_for(lambda: not any(map(alive, pids)))
    (tmp_path / "hold-2").unlink()
    run_grid(grid, out, executor="slurm", slurm={"time": 10})
    assert squares(out) == ["4", "9"]
    assert sorted(starts(tmp_path)) == (["2", "2", "3"] if how == signal.SIGINT else ["2", "3"])


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_containers_quota_limits_the_cores(files, cores, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert _container_cores(tmp_path) == cores
