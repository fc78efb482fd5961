"""Every name that a release documented stays where it was, and importing stays instant."""

import subprocess
import sys
from functools import reduce
from pathlib import Path
from pkgutil import iter_modules, resolve_name

import pytest

import scit

RELEASED = (Path(__file__).parent / "fixtures" / "released-names.txt").read_text().split()


def fresh(code):
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_name_imports_from_its_documented_module(name):
    assert resolve_name(name) is not None


def test_names_work_as_the_docs_write_them_after_a_bare_import():
    fresh(f"import scit; {'; '.join(RELEASED)}")


def test_a_package_that_came_in_with_another_still_finds_its_modules():
    fresh(
        "import scit; scit.read_result; scit.questions.verdicts.digest; scit.results.pages.Report"
    )


def test_importing_loads_no_library():
    fresh("import scit, sys; assert not {'torch', 'pandas', 'numpy'} & set(sys.modules)")


def test_no_module_shares_a_name_with_a_top_level_function():
    assert not {module.name for module in iter_modules(scit.__path__)} & set(scit.__all__)


@pytest.mark.parametrize("name", ["nothing", "study.nothing"])
def test_an_unknown_name_is_an_attribute_error(name):
    with pytest.raises(AttributeError, match="nothing"):
        reduce(getattr, name.split("."), scit)
