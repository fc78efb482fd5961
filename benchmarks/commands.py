"""Whole commands, as a user waits for them: each in a new process, with nothing remembered.

    python benchmarks/commands.py [PART ...] [--problems SVAMP.json] [--n 16]

verdict   scit run --solved --n 16 on SmolLM2-360M in soft tokens, against the first release
usage     scit usage on SmolLM2-135M in soft tokens, against the first release
trace     scit trace, likewise
explain   scit explain on the verdict's job, against each of its questions alone
resume    scit run on SmolLM2-135M: killed three quarters through, started again, and once more
routes    scit routes on a bundled model, and on SmolLM2-135M in soft tokens and in text
loops     each question on the bundled looped model
bundled   each question on a bundled model, with remembering on and off
grid      scit grid smoke, and the same when it is finished
start     how long it takes until anything happens, from a shell and from Python

The first release is taken from this repository's history with `git archive`. Without `--problems`,
the word problems are made up. The tables are in Markdown.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "bb2a6da"
SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
COMMAND_LINE = "import sys; from scit.cli import main; sys.exit(main())"
QUESTIONS = {"usage": "usage", "routes": "routes", "run": "verdict", "trace": "trace"}


def word_problems(path: Path, count: int) -> Path:
    """A made-up file in GSM8K's format."""
    rng, lines = random.Random(0), []
    for _ in range(count):
        boxes, each, loose = rng.randint(2, 9), rng.randint(10, 30), rng.randint(31, 99)
        question = f"Ann has {boxes} boxes of {each} pens, and {loose} more pens. How many in all?"
        packed, total = boxes * each, boxes * each + loose
        steps = f"<<{boxes}*{each}={packed}>>{packed}\n<<{packed}+{loose}={total}>>{total}"
        lines.append(json.dumps({"question": question, "answer": f"{steps}\n#### {total}"}))
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


@dataclass(frozen=True)
class Run:
    seconds: float
    out: Path

    def finding(self, command: str) -> str:
        """What the stored result says, in a few words that both releases have."""
        result = json.loads((self.out / f"{QUESTIONS[command]}.json").read_text(encoding="utf-8"))
        if command == "run":
            return " ".join(str(result[key]) for key in ("status", "segment", "no_call_kind"))
        return str(result["needs"] if command == "usage" else result["headline"])


class Bench:
    """Runs commands in a scratch folder, and prints a line for each as it ends."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        made_up = scratch / "problems.jsonl"
        self.problems = (options.problems or word_problems(made_up, 1000)).absolute()

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def clock(self) -> float:
        if not self.options.cpu_time:
            return time.perf_counter()
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return used.ru_utime + used.ru_stime

    def python(
        self,
        code: str,
        arguments: Sequence[object] = (),
        tree: Path = ROOT,
        cache: Path | str | None = None,
        kill_after: float | None = None,
    ) -> float:
        """Seconds for `python -c`, with the scit in `tree`. By default its cache is new."""
        settings = {"PYTHONPATH": str(tree), "SCIT_CACHE": str(cache or self.folder())}
        words = [sys.executable, "-c", code, *map(str, arguments)]
        began = self.clock()
        with suppress(subprocess.TimeoutExpired):
            done = subprocess.run(
                words,
                cwd=self.scratch,
                env=os.environ | settings,
                capture_output=True,
                text=True,
                timeout=kill_after,
            )
            if done.returncode:
                raise SystemExit(f"{' '.join(words[3:]) or code} failed:\n{done.stderr[-2000:]}")
        return self.clock() - began

    def scit(
        self,
        words: Sequence[object],
        tree: Path = ROOT,
        cache: Path | str | None = None,
        kill_after: float | None = None,
    ) -> Run:
        """One command that writes a result."""
        out = self.folder() / "result"
        return Run(self.python(COMMAND_LINE, [*words, "--out", out], tree, cache, kill_after), out)

    def first_release(self) -> Path:
        tree = self.folder()
        folders = "scit", "data"
        archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, *folders], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        (tree / "data").rename(tree / "scit" / "data")  # as in its wheel
        (tree / "scit" / "data" / "__init__.py").touch()
        where = f"import scit.data as d; assert d.__file__.startswith({str(tree)!r}), d.__file__"
        self.python(where, tree=tree)
        return tree

    def job(self, model: str, n: int | None, latent: str = "soft") -> list[object]:
        """The options for a real model on the problems. Its weights are fetched and read first."""
        model = self.options.model or model
        self.python(f"import scit; scit.load({model!r}, latent={latent!r})")
        words: list[object] = ["--model", model, "--latent", latent, "--problems", self.problems]
        words += ["--dtype", "float32"]
        count = self.options.n or n
        words += ["--n", count] if count else []
        return words + (["--steps", self.options.steps] if self.options.steps else [])


def heading(*columns: str) -> None:
    print()
    line(*columns)
    print("|" + "---|" * len(columns))


def line(*cells: object) -> None:
    shown = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(shown), "|", flush=True)


def against_first_release(bench: Bench, command: str, words: Sequence[object]) -> None:
    heading(f"scit {command}", "Seconds", "Times as long", "Finding")
    now = bench.scit([command, *words])
    line("now", now.seconds, 1.0, now.finding(command))
    then = bench.scit([command, *words], bench.first_release())
    line(FIRST_RELEASE, then.seconds, then.seconds / now.seconds, then.finding(command))


def verdict(bench: Bench) -> None:
    against_first_release(bench, "run", [*bench.job(MEDIUM, 16), "--solved"])


def usage(bench: Bench) -> None:
    against_first_release(bench, "usage", bench.job(SMALL, None))


def trace(bench: Bench) -> None:
    against_first_release(bench, "trace", bench.job(SMALL, None))


def explain(bench: Bench) -> None:
    job = bench.job(MEDIUM, 16)
    heading("Command", "Seconds", "explain takes so many times as long")
    whole = bench.scit(["explain", *job, "--solved"])
    line("scit explain", whole.seconds, 1.0)
    for command in bench.options.alone:
        selecting = ["--solved"] if command in ("run", "trace") else []
        alone = bench.scit([command, *job, *selecting])
        line(f"scit {command}", alone.seconds, whole.seconds / alone.seconds)


def resume(bench: Bench) -> None:
    words = ["run", *bench.job(SMALL, 16), "--solved"]
    heading("scit run", "Seconds", "Share of a whole run")
    began = time.perf_counter()
    whole = bench.scit(words)
    line("whole", whole.seconds, 1.0)
    cache = bench.folder()
    bench.scit(words, cache=cache, kill_after=0.75 * (time.perf_counter() - began))
    for label in ("after a kill at three quarters", "finished"):
        again = bench.scit(words, cache=cache)
        line(label, again.seconds, again.seconds / whole.seconds)


def routes(bench: Bench) -> None:
    heading("scit routes", "Seconds")
    line("the default model", bench.scit(["routes"]).seconds)
    for latent in ("soft", "text"):
        line(
            f"a real model, {latent}", bench.scit(["routes", *bench.job(SMALL, 16, latent)]).seconds
        )


def loops(bench: Bench) -> None:
    heading("On tiny-loop", "Seconds")
    for command in ("usage", "routes", "trace", "explain"):
        line(f"scit {command}", bench.scit([command, "--model", "tiny-loop"]).seconds)
    call = "import scit; scit.explain(scit.load('tiny-loop'))"
    line("scit.explain, from Python", bench.python(call))


def bundled(bench: Bench) -> None:
    heading("Command", "Seconds", "With remembering off", "Finished")
    chain = ["--model", "tiny-chain"]
    for words in (["explain"], ["run"], ["run", "--full"], ["usage", *chain], ["trace", *chain]):
        cache = bench.folder()
        runs = (bench.scit(words, cache=where) for where in (cache, "off", cache))
        line(" ".join(["scit", *words]), *(run.seconds for run in runs))


def grid(bench: Bench) -> None:
    heading("scit grid smoke", "Seconds")
    words = ["grid", "smoke", "--out", bench.folder() / "grid"]
    for label in ("through papermill", "already finished"):
        line(label, bench.python(COMMAND_LINE, words))


def start(bench: Bench) -> None:
    heading("Start-up", "Seconds")
    for word in ("--help", "list"):
        line(f"scit {word}", bench.python(COMMAND_LINE, [word]))
    small = f"scit.load({SMALL!r}, latent='soft')"
    bench.python(f"import scit; {small}")
    for label, code in {
        "import scit": "pass",
        "import torch and transformers' models": "import transformers.modeling_utils",
        "an engine for the default model": "scit.Engine(scit.load())",
        "an engine for SmolLM2-135M": f"scit.Engine({small})",
    }.items():
        line(label, bench.python(f"import scit; {code}"))


def main() -> None:
    every = start, bundled, loops, grid, resume, routes, verdict, explain, usage, trace
    parts = {part.__name__: part for part in every}
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cli.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    cli.add_argument("--problems", type=Path, help="a benchmark file, such as SVAMP.json")
    cli.add_argument("--n", type=int, help="in place of each real job's own")
    cli.add_argument("--steps", type=int, help="likewise")
    cli.add_argument("--model", help="likewise")
    cli.add_argument("--alone", nargs="+", choices=QUESTIONS, default=QUESTIONS, help="for explain")
    cli.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    options = cli.parse_args()
    if unknown := set(options.parts) - parts.keys():
        cli.error(f"there is no part {unknown.pop()}; choose from {', '.join(parts)}")
    if options.problems and not options.problems.is_file():
        cli.error(f"there is no file {options.problems}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        for part in options.parts or parts:
            parts[part](bench)


if __name__ == "__main__":
    main()
