"""A model that is a function, `module:name`, on the command line and in a rerun."""

import sys

import scit
from scit.cli import main
from scit.results.pages import Report

MODULE = """
import dataclasses, pathlib, scit
pathlib.Path("imported").touch()

class Scaled(scit.Step):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden, at):
        return self.inner(hidden) * %s

def model():
    parts = scit.load("tiny-chain")
    return dataclasses.replace(parts, projection=Scaled(parts.projection))
"""


def test_a_rerun_imports_a_model_only_when_it_is_named_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("scit.results.report.report_of", lambda one: Report("", one.summary()))
    (tmp_path / "scaled.py").write_text(MODULE % 0)
    assert main("usage --model scaled:model --n 16 --quick --out first".split()) == 0
    # The user's step feeds zeros to a model that needs its recurrence, and otherwise solves all.
    assert scit.read_result("first").line()["accuracy"] < 0.5

    del sys.modules["scaled"]
    (tmp_path / "imported").unlink()
    assert main("rerun first --out second".split()) == 2
    assert "--model scaled:model" in capsys.readouterr().err
    assert not (tmp_path / "imported").exists()

    assert main("rerun first --out second --model scaled:model".split()) == 0
    assert "are the stored ones" in capsys.readouterr().out

    (tmp_path / "scaled.py").write_text(MODULE % 1)
    assert main("rerun first --out third --model scaled:model".split()) == 2
    assert "cannot be repeated" in capsys.readouterr().err
    del sys.modules["scaled"]
