"""Repositories laid out in a hub cache, for commands that run offline."""

import hashlib
import shutil

import huggingface_hub


def cache_repository(cache, repo, **folders):
    """Each folder becomes a commit, on the branch that has its name."""
    home = cache / f"models--{repo.replace('/', '--')}"
    (home / "refs").mkdir(parents=True)
    for branch, folder in folders.items():
        commit = hashlib.sha1(branch.encode()).hexdigest()
        shutil.copytree(folder, home / "snapshots" / commit)
        (home / "refs" / branch).write_text(commit)


def go_offline(monkeypatch, cache):
    """In this process, which has read the variables already, and in those that it starts."""
    for name, value in {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GGSMITH_CACHE", str(cache / "converted"))
