"""A mock of the Hub that opens no socket."""

import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
from huggingface_hub import errors

from scit.locations import releases

MAIN = "a" * 40


class Hub:
    """Repositories in one folder; downloads go to a cache with huggingface_hub's layout."""

    def __init__(self, root, monkeypatch):
        self.remote, self.cache, self.fetched, self.online = root / "hub", root / "cache", [], True
        self.main, self.gated = MAIN, ("meta-llama/",)
        monkeypatch.setattr(huggingface_hub, "model_info", self.model_info)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", self.hf_hub_download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(self.cache))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def folder(self, name, commit=None):
        path = self.remote / name / (commit or releases().get(name, {}).get("revision", MAIN))
        path.mkdir(parents=True, exist_ok=True)
        return path

    def model_info(self, name, revision=None, timeout=None):
        path = self.remote / name / (revision or self.main)
        if not self.online:
            raise errors.OfflineModeIsEnabled("offline mode is enabled")
        if name.startswith(self.gated):
            raise errors.GatedRepoError("gated", response=Mock(headers={}))
        if not path.exists():
            kind = "Revision" if path.parent.exists() else "Repository"
            raise getattr(errors, f"{kind}NotFoundError")("not found", response=Mock(headers={}))
        files = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
        return SimpleNamespace(sha=path.name, siblings=[Mock(rfilename=file) for file in files])

    def hf_hub_download(self, name, file, revision=None):
        commit = self.model_info(name, revision).sha
        store = self.cache / f"models--{name.replace('/', '--')}"
        path = store / "snapshots" / commit / file
        for folder in (path.parent, store / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        if revision is None:
            (store / "refs" / "main").write_text(commit)
        self.fetched.append((name, file))
        return shutil.copy(self.remote / name / commit / file, path)
