"""Finds the upstream commit behind each break, by bisection."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from .git import Mirror

Probe = Callable[[str, set[Hashable]], set[Hashable]]  # which of these breaks a commit has


@dataclass(frozen=True)
class Commit:
    id: str
    subject: str
    undone: bool  # the new pin lacks it, where the old one had it

    def __str__(self) -> str:
        return f"{'without' if self.undone else 'since'} {self.id[:12]} {self.subject}"


def _first(states: Sequence[str], breaks: set[Hashable], probe: Probe) -> dict[Hashable, int]:
    """The index of the state where each break begins. The last has them all, and one probe serves every break."""
    if not breaks or len(states) == 1:
        return dict.fromkeys(breaks, 0)
    half = len(states) // 2
    early = probe(states[half - 1], breaks)
    late = _first(states[half:], breaks - early, probe)
    return _first(states[:half], early, probe) | {each: half + index for each, index in late.items()}


def _among(mirror: Mirror, commits: Sequence[str], breaks: set[Hashable], probe: Probe) -> dict[Hashable, str]:
    """Where the commit is a merge, goes on in the branch that it brought, if that has the break by itself."""
    found = {each: commits[index] for each, index in _first(commits, breaks, probe).items()}
    for commit in set(found.values()):
        parents = mirror.parents(commit)
        if len(parents) == 2 and (branch := mirror.first_parents(*parents)):
            merged = probe(parents[1], {each for each in found if found[each] == commit})
            found |= _among(mirror, branch, merged, probe)
    return found


def culprits(mirror: Mirror, old: str, new: str, breaks: set[Hashable], probe: Probe) -> dict[Hashable, Commit]:
    """The way from the old pin to the new one may first lead back, to the last commit that they share."""
    if not breaks:
        return {}
    base = mirror.common_ancestor(old, new)
    back, forward = mirror.first_parents(base, old)[::-1], mirror.first_parents(base, new)
    early = set() if not back else probe(base, breaks) if forward else breaks
    undone = {each: back[index] for each, index in _first([*back[1:], base], early, probe).items()}
    added = _among(mirror, forward, breaks - early, probe) if forward else {}
    commits = {
        commit: Commit(commit, mirror.subject(commit), commit in back) for commit in {*(undone | added).values()}
    }
    return {each: commits[commit] for each, commit in (undone | added).items()}
