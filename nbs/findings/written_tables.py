"""The tables of written.ipynb: one model in text and in soft tokens, with and without its answer.

    python nbs/findings/written_tables.py SVAMP.json

Each of the four settings is asked all four questions. Whole results go under --work, where a run
that was stopped takes them up again. The tables under --out hold no text of the benchmark.
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import pandas as pd

import scit
from scit.questions.traces import best_partial, main_findings
from scit.study.result import Result
from scit.study.sample import sample_of

TRACED_STEPS = (1, 16, 32, 48)  # besides the steps at which each problem writes a value


def questions(engine: scit.Engine, file: Path, pairs: int, problems: int) -> dict[str, Any]:
    """A function for each question. The routes are those of the verdict's own pairs."""
    sample = sample_of(engine, file, pairs)
    steps = [step for step in TRACED_STEPS if step <= engine.model.steps]

    def routes() -> Result:
        solved = sample.draw((pair for _, pair in sample.pairs()), pairs, solved=True).cases
        return scit.routes(engine, solved, pairs, timeline=False)

    return {
        "usage": lambda: scit.usage(engine, file, problems, steps=False),
        "verdict": lambda: scit.diagnose(engine, sample, solved=True),
        "routes": routes,
        "trace": lambda: scit.trace(engine, sample, latents=steps, details=False),
    }


def kept(folder: Path, question: str, ask: Callable[[], Result]) -> Result:
    """The result in a folder, which is made if it is not there."""
    if not (folder / f"{question}.json").exists():
        scit.save_result(ask(), folder)
    result: Result = scit.read_result(folder)
    return result


def tables_of(result: Any) -> dict[str, pd.DataFrame]:
    """A result's answer and numbers."""
    about = result.about
    answer = {"headline": result.headline, "call": result.line()["call"], "n": about["n_used"]}
    answer |= {key: about["model"][key] for key in ("name", "dtype", "steps")}
    answer |= {"tried": about.get("selection", {}).get("tried"), **about["thoughts"]}
    rates = [
        {"measure": name, "n": rate.n, "rate": rate.value, "low": rate.low, "high": rate.high}
        for name, rate in result.rates().items()
    ]
    tables = {"answers": pd.DataFrame([answer]), "rates": pd.DataFrame(rates)}
    if result.kind == "usage":
        wanted = [name for name in ("replacements", "edits") if name in result.tables]
        tables |= {name: result.tables[name] for name in wanted}
    if result.kind == "routes":
        tables["routes"] = result.table
    if result.kind == "trace":
        written = result.table.query("site == 'written' and field == variable")
        shown = [main_findings(result.table), best_partial(result), written]
        tables["sites"] = pd.concat(shown).drop_duplicates()
    return tables


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
@click.option("--dtype", default="bfloat16")
@click.option("--steps", default=96)
@click.option("--pairs", default=48, help="Solved pairs, for all but usage.")
@click.option("--problems", default=128, help="Problems, for usage.")
@click.option("--work", default="outputs/written-svamp", type=Path)
@click.option("--out", default="outputs/findings/written-svamp", type=Path)
def main(
    file: Path, model: str, dtype: str, steps: int, pairs: int, problems: int, work: Path, out: Path
) -> None:
    size = f"{Path(model).name}-{file.stem}-{dtype}-{steps}-{pairs}-{problems}"
    out.mkdir(parents=True, exist_ok=True)
    gathered = defaultdict(list)
    for before_answer in (False, True):
        for latent in ("text", "soft"):
            options = {"latent": latent, "before_answer": before_answer}
            engine = scit.Engine(scit.load(model, dtype=dtype, steps=steps, **options))
            labels = {"reasoning": latent, "before_answer": before_answer}
            setting = f"{latent}-before-answer" if before_answer else latent
            for question, ask in questions(engine, file, pairs, problems).items():
                result = kept(work / size / setting / question, question, ask)
                click.echo(f"{setting}, {question}: {result.headline}")
                for name, table in tables_of(result).items():
                    gathered[name].append(table.assign(question=question, **labels))
                    pd.concat(gathered[name]).round(4).to_csv(out / f"{name}.csv", index=False)


if __name__ == "__main__":
    main()
