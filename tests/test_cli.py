"""The commands, as a user types them."""

import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import scit
from scit.basics import progress, write_text
from scit.cli import main
from scit.grid.cells import Cell
from scit.pair_files import write_pairs


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verdict(folder):
    return json.loads(Path(folder, "verdict.json").read_text())


def test_run_writes_its_three_files_and_prints_no_warning():
    program = Path(sys.executable).with_name("scit")
    done = subprocess.run([program, "run", "--n", "32"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and "latent cache" in done.stdout
    [folder] = Path("outputs").iterdir()
    found = verdict(folder)
    assert (found["status"], found["segment"], found["necessity"]) == (
        "active_carrier",
        "latent",
        "full",
    )
    assert all({"value", "threshold", "outcome"} <= set(check) for check in found["checks"])
    assert pd.read_parquet(folder / "scores.parquet")["logp_counterfactual"].notna().all()
    assert (folder / "report.html").exists()


def test_help_loads_no_heavy_library():
    code = "import sys; from scit.cli import main; main(['run', '--help']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "pandas", "seaborn", "papermill", "peft", "transformers"} & set(loaded)


def test_a_different_run_does_not_replace_a_result_unless_told_to(capsys):
    write_pairs(scit.make_pairs("coins", 24), "pairs.csv")
    arguments = ["run", "--pairs", "pairs.csv", "--out", "out"]
    assert main(arguments) == 0 and verdict("out")["segment"] == "latent"
    write_pairs(scit.make_pairs("books", 24), "pairs.csv")
    first, _ = verdict("out"), capsys.readouterr()
    assert main(arguments) == 2 and verdict("out") == first
    assert "carries the answer" not in capsys.readouterr().out
    assert main([*arguments, "--overwrite"]) == 0 and verdict("out") != first


def test_a_no_call_is_a_result():
    assert main(["run", "--task", "balls[P=40..60]", "--n", "8", "--out", "out"]) == 0
    assert verdict("out")["status"] == "no_call" and verdict("out")["segment"] is None


def test_the_committed_gpt2_adapter_opens_and_has_its_published_carrier():
    model = Path(__file__).parents[1] / "data" / "codi-gpt2-arithmetic"
    assert (
        main(["run", "--model", str(model), "--n", "16", "--teacher-forced", "--out", "out"]) == 0
    )
    assert verdict("out")["status"] == "carrier_shift"


def test_the_committed_chain_adapter_needs_its_recurrence():
    model = Path(__file__).parents[1] / "data" / "gpt2-chain"
    assert sum(file.stat().st_size for file in model.iterdir()) < 15e6
    assert main(["usage", "--model", str(model), "--n", "16", "--quick", "--out", "out"]) == 0
    used = scit.read_result("out")
    assert used.needs == "recurrence" and used.table["rate"][0] >= 0.9


def test_a_task_of_ones_own_is_found_in_the_working_directory():
    Path("my_balls.py").write_text(
        "from dataclasses import replace\nfrom scit.templates import balls\n"
        "mine = replace(balls, name='mine')\n"
    )
    assert main(["run", "--task", "my_balls:mine", "--n", "24", "--out", "out"]) == 0
    assert verdict("out")["segment"] == "latent"


def test_accuracy_counts_wrong_answers_in_a_file(capsys):
    pairs = scit.make_pairs("balls", 4)
    answers = [*(pair.candidates["recipient"] for pair in pairs[:3]), "99"]
    lines = [
        {"question": p.recipient, "answer": f"#### {a}"}
        for p, a in zip(pairs, answers, strict=True)
    ]
    Path("questions.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert main(["accuracy", "--questions", "questions.jsonl"]) == 0
    assert "wrote 'The answer is" in capsys.readouterr().out
    assert main(["accuracy", "--problems", "questions.jsonl", "--out", "out"]) == 0
    last = pd.read_csv("out/accuracy.csv").iloc[-1]
    assert (last["latents"], last["n"], last["accuracy"]) == (6, 4, 0.75)
    assert last["low"] < 0.75 < last["high"]
    assert main(["accuracy", "--problems", "questions.jsonl", "--n", "3", "--out", "out"]) == 2


def test_usage_and_trace_ask_about_the_trained_task_and_save(capsys):
    assert main(["usage", "--n", "64", "--quick", "--out", "used"]) == 0
    assert scit.read_result("used").needs == "recurrence"
    assert main(["trace", "--n", "64", "--quick", "--out", "traced"]) == 0
    assert scit.read_result("traced").table["found"].any()
    assert main(["trace", "--n", "64", "--quick", "--out", "used"]) == 2
    assert main(["run", "--model", "tiny-chain", "--n", "32", "--memory", "1", "--out", "v"]) == 0
    assert verdict("v")["task"].startswith("chain")


def test_a_no_calls_advice_is_a_command_that_runs(capsys):
    task = "balls[P=2..32]"
    assert main(["run", "--task", task, "--n", "64", "--out", "gate"]) == 0
    [advice] = re.findall(r"scit (run .*--solved.*)", capsys.readouterr().out)
    assert main([*shlex.split(advice), "--out", "solved"]) == 0
    assert verdict("gate")["status"] == "no_call" and verdict("solved")["segment"] == "latent"
    assert verdict("solved")["selection"]["tried"] > verdict("solved")["selection"]["kept"]
    assert main(["compare", "gate", "solved", "--out", "both"]) == 0
    assert Path("both/comparison.tex").exists()


def test_a_failed_experiment_keeps_the_verdict_and_exits_1(capsys):
    Path("broken.py").write_text(
        "import scit\n"
        "mine = scit.Experiment('mine', lambda model: 1 / 0, scit.Chart('T', 'C', by='x'))"
    )
    assert main(["run", "--n", "24", "--experiment", "broken:mine", "--out", "out"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err and verdict("out")["segment"] == "latent"


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
@pytest.mark.parametrize(
    "command, theirs",
    [
        ("grid smoke", "figures/carrier_map.pdf"),
        ("grid smoke", "tables/controls.csv"),
        ("run", "report.html"),
        ("usage", "scores.parquet"),
        ("trace", "trace.json"),
        ("train known-incompetent", "recipe.json"),
        ("convergence", "report.html"),
    ],
)
def test_no_command_replaces_a_users_file(capsys, command, theirs, options):
    write_text("mine", Path("out", theirs))
    assert main([*command.split(), "--out", "out", *options]) == 2
    assert theirs in capsys.readouterr().err and Path("out", theirs).read_text() == "mine"
    assert not Path("out/cells").exists()


def test_train_writes_a_checkpoint_that_loads():
    assert (
        main(["train", "known-incompetent", "--updates", "2", "--seed", "5", "--out", "out"]) == 0
    )
    assert scit.load("out").steps == 3
    assert json.loads(Path("out/scit.json").read_text())["record"]["seed"] == 5


def test_a_grid_runs_collects_and_knows_what_is_done(capsys):
    Path("grid.yaml").write_text("notebook: carrier\nparameters: {n: 24}\naxes:\n  task: [books]\n")
    arguments = ["grid", "grid.yaml", "--out", "out"]
    assert main([*arguments, "--dry-run"]) == 0 and "1 missing" in capsys.readouterr().out
    assert main(arguments) == 0
    table = pd.read_csv("out/tables/verdicts.csv")
    assert table[["task", "status", "segment"]].values.tolist() == [
        ["books", "active_carrier", "latent"]
    ]
    assert main([*arguments, "--dry-run"]) == 0 and "1 done" in capsys.readouterr().out
    assert main(["collect", "out", "--floor", "0.9"]) == 0


def test_a_failed_cell_makes_the_exit_status_one(capsys):
    from notebook_files import write_notebook

    write_notebook(Path("mine.ipynb"), "x = 1", "1 / x")
    Path("grid.yaml").write_text("notebook: mine.ipynb\naxes:\n  x: [0, 1]\n")
    assert main(["grid", "grid.yaml", "--out", "out"]) == 1
    assert "1 done, 1 failed" in capsys.readouterr().out


def test_list_names_everything(capsys):
    assert main(["list"]) == 0
    assert {"tiny-natural", "zen-E/CODI-gpt2", "list_filter_sum", "smoke"} <= set(
        capsys.readouterr().out.split()
    )


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("run --model tiny", "tiny-latent-tail"),
        ("run --task bals", "books"),
        ("run --n 0", "--n"),
        ("run --n 5 --task fixed_rule --pairs x.csv", "does not apply"),
        ("run --task balls[P=2..3,B=2..3,C=1..2]", "pairs"),
        ("run --task relation_chain", "vocabulary lacks"),
        ("run --pairs missing.csv", "missing.csv"),
        ("run --pairs columns.csv", "counterfactual_answer"),
        ("run --pairs twice.csv", "(?i)(row|line) 2"),
        ("run --distance 2", "--problems"),
        ("run --problems missing.json --distance x", "distance"),
        ("run --experiment nothing", "layer_blocks"),
        ("run --latent firm", "soft"),
        ("usage --task chain --problems x.json", "does not apply"),
        ("trace --problems missing.json", "missing.json"),
        ("compare nowhere", "nowhere"),
        ("check-device abacus", "abacus"),
        ("run --steps -1", "steps"),
        ("run --full --quick", "does not apply"),
        ("run --floor 0.2", "below the floor"),
        ("run --out columns.csv", "is a file"),
        ("run --modle x", "--model"),
        ("train nothing --out x", "tiny-natural"),
        ("train tiny-natural --out x --device gpu", "gpu"),
        ("grid nothing.yaml --out x", "nothing.yaml"),
        ("grid smoke --out x --slurm partition", "NAME=VALUE"),
        ("collect nowhere", "nowhere"),
        ("convergence --partitions 11 --out x", "--partitions"),
    ],
)
def test_a_mistake_exits_2_with_one_line(capsys, arguments, message):
    Path("columns.csv").write_text("recipient_prompt,source_prompt,recipient_answer\na,b,1\n")
    Path("twice.csv").write_text(
        "recipient_prompt,source_prompt,recipient_answer,counterfactual_answer\na,b,1,1\n"
    )
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert re.search(message, line), line
    assert not list(Path().glob("**/verdict.json"))


def test_a_notebook_gets_one_bar_with_time_remaining_and_a_pipe_none(monkeypatch, capsys):
    def nested():
        for _ in progress(range(2), "outer", delay=0, mininterval=0):
            for _ in progress(range(2), "inner", delay=0.01, mininterval=0):
                time.sleep(0.02)
        return capsys.readouterr()

    monkeypatch.delenv("SCIT_PROGRESS", raising=False)
    monkeypatch.setattr("IPython.get_ipython", lambda: None)
    assert nested() == ("", "")
    monkeypatch.setattr("IPython.get_ipython", lambda: SimpleNamespace(kernel=True))
    shown = nested()
    assert "outer:  50%" in shown.out and "<00:00" in shown.out
    assert "inner" not in shown.out and "\x1b" not in shown.out and not shown.err


def test_a_failed_convergence_cell_is_one_line(monkeypatch, capsys):
    failed = Cell("convergence", {"seed": 0}, {}, {}, "", Path(), "failed", "The kernel died.")
    monkeypatch.setattr("scit.grid.run_grid", lambda *_, **__: [failed])
    assert main(["convergence", "--out", "adders"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "1 of 1 cells failed" in line and "The kernel died." in line
