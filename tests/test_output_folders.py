"""scit replaces and deletes only what it can show that it wrote, whenever it is killed."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

from scit.basics import (
    InputError,
    atomic,
    check_free,
    discard,
    holding,
    own_files,
    replacing,
    settle,
    write_text,
)

FIXTURES = Path(__file__).parent / "fixtures"


def write(out, edition, *names, **options):
    with replacing(out, "index.json", {"format_version": 1}, **options) as stage:
        for name in names:
            write_text(edition, stage / name)


def contents(out):
    return {p.relative_to(out).as_posix(): p.read_text() for p in out.rglob("*.txt")}


def hidden(out):
    return {path.name for path in out.rglob(".*")} - {".scit.lock", ".scit-files.json"}


def killed(work, before_call):
    """Run `work` in a child that dies at once before its n-th rename or deletion."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    calls = itertools.count()

    def mortal(call):
        return lambda *a, **k: os._exit(1) if next(calls) == before_call else call(*a, **k)

    try:
        for name in ("rename", "replace", "unlink", "rmdir"):
            setattr(os, name, mortal(getattr(os, name)))
        work()
    finally:
        os._exit(0)


def test_a_kill_at_any_moment_leaves_one_whole_result_and_then_no_litter(tmp_path):
    old = {"a.txt": "old", "b.txt": "old", "notes.txt": "mine"}
    new = {"a.txt": "new", "t/c.txt": "new", "notes.txt": "mine"}
    seen = []
    for call in itertools.count():
        write(out := tmp_path / str(call), "old", "a.txt", "b.txt")
        (out / "notes.txt").write_text("mine")
        died = killed(lambda out=out: write(out, "new", "a.txt", "t/c.txt"), call)
        settle(out)
        seen.append({k: v for k, v in contents(out).items() if not k.startswith(".")})
        assert seen[-1] in (old, new)
        write(out, "third", "a.txt")
        assert contents(out) == {"a.txt": "third", "notes.txt": "mine"} and not hidden(out)
        if not died:
            break
    assert seen[0] == old and seen[-1] == new and len(seen) > 8


def test_the_next_writer_of_a_named_file_clears_a_killed_ones_scratch(tmp_path):
    path = tmp_path / "split[1].txt"
    assert killed(lambda: write_text("first", path), 0) and hidden(tmp_path)
    with atomic(path) as living:
        living.write_text("third")
        write_text("second", path)
    assert [p.read_text() for p in tmp_path.iterdir()] == ["third"]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("theirs", ["t/c.txt", "t", "index.json", "a.txt/inner.txt"])
def test_a_users_file_is_never_replaced(tmp_path, theirs, overwrite):
    write_text("mine", tmp_path / theirs)
    with pytest.raises(InputError, match="scit did not write it"):
        write(tmp_path, "new", "a.txt", "t/c.txt", overwrite=overwrite)
    files = [p for p in tmp_path.rglob("[!.]*") if p.is_file()]
    assert [p.read_text() for p in files] == ["mine"] and not hidden(tmp_path)


@pytest.mark.parametrize("names", [["a.txt"], ["b.txt"]], ids=["replaced", "removed"])
def test_a_file_that_the_user_edited_needs_overwrite(tmp_path, names):
    write(tmp_path, "old", "a.txt")
    (tmp_path / "a.txt").write_text("odd")
    with pytest.raises(InputError, match="changed since scit wrote it"):
        write(tmp_path, "new", *names)
    assert contents(tmp_path) == {"a.txt": "odd"}
    write(tmp_path, "new", *names, overwrite=True)
    assert contents(tmp_path) == {names[0]: "new"}


def test_a_released_result_is_ours_and_its_neighbours_are_not(tmp_path):
    shutil.copytree(FIXTURES / "result-v1", out := tmp_path / "result")
    write_text("mine", out / "tables" / "mine.csv")
    check_free(out, ["verdict.json", "scores.parquet", "tables/segments.csv"])
    discard(out)
    assert [p.name for p in out.rglob("*") if p.is_file()] == ["mine.csv"]


def test_an_index_cannot_claim_a_file_outside_its_folder(tmp_path):
    write_text("mine", tmp_path / "notes.txt")
    write_text('{"format_version": 1, "files": ["../notes.txt"]}', tmp_path / "a/verdict.json")
    assert list(own_files(tmp_path / "a")) == ["verdict.json"]
    discard(tmp_path / "a")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_held_folder_can_be_refused_at_once(tmp_path):
    from filelock import FileLock

    with FileLock(tmp_path / ".scit.lock"), pytest.raises(InputError, match="Another run"):
        with holding(tmp_path, wait=False):
            pass
