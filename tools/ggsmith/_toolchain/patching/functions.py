"""Says what became of a function that an error names. This only explains: the compiler has decided what breaks."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from .syntax import Compilation, Diagnostic
from .trees import Tree

HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".h++")

_LITERAL_OR_COMMENT = re.compile(r"""(?<!\w)'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*"|//.*|/\*(?s:.*?)\*/""")
_ATTRIBUTE = re.compile(r"^[ \t]*#(?:.*\\\r?\n)*.*|__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)|\bextern\b", re.M)


@dataclass(frozen=True)
class LostFunction:
    name: str
    change: str  # removed, changed, or moved to a header that the user's code does not include
    old: list[str]
    new: list[str]
    moved_to: str | None

    def __str__(self) -> str:
        fate = {"changed": "changed", "removed": "was removed", "moved": f"moved to {self.moved_to}"}[self.change]
        details = [*(f"was {text}" for text in self.old), *(f"now {text}" for text in self.new)]
        return "\n    ".join([f"{self.name} {fate}", *(details if self.change == "changed" else [])])


def names_in(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in re.findall(r"\b[A-Za-z_]\w*", _LITERAL_OR_COMMENT.sub(" ", text))}


def _declarations(name: str, texts: Iterable[str]) -> list[str]:
    """A declaration has a type before the name, where a call has nothing, an operator or `return`."""
    pattern = re.compile(rf"(?!(return|else)\b)\w[\w:<>,*&\s]*[\s*&]{name} ?\(.*\).*")
    plain = (_ATTRIBUTE.sub(" ", _LITERAL_OR_COMMENT.sub('""', text)) for text in texts if name in text)
    statements = (" ".join(part.split()) for text in plain for part in re.split(r"[;{}]", text) if name in part)
    return list(dict.fromkeys(each for statement in statements if pattern.fullmatch(each := statement.lstrip('" '))))


def _fate(name: str, before: Compilation, after: Compilation, new: Tree) -> LostFunction | None:
    was = _declarations(name, before.upstream_code.values())
    now = _declarations(name, after.upstream_code.values())
    if set(was) <= set(now):
        return None
    if now:
        return LostFunction(name, "changed", was, now, None)
    for header in (path for path in new.files() if path.endswith(HEADER_SUFFIXES) and (new.root / path).is_file()):
        if now := _declarations(name, [(new.root / header).read_text("utf-8", "replace")]):
            return LostFunction(name, "moved", was, now, header)
    return LostFunction(name, "removed", was, [], None)


def behind(
    errors: Iterable[Diagnostic], before: Compilation, after: Compilation, new: Tree
) -> dict[Diagnostic, LostFunction]:
    """The function of each error that has one: the first that its words name, or else its line."""
    known = names_in(before.upstream_code.values())
    fates: dict[str, LostFunction | None] = {}
    found = {}
    for error in errors:
        quoted = " ".join(re.findall(r"'(.*?)'", " ".join((error.message, *error.notes[:3]))))
        for name in (*re.findall(r"\w+", quoted), *re.findall(r"(\w+)\s*\(", error.code)):
            if name in known and name not in fates:
                fates[name] = _fate(name, before, after, new)
            if function := fates.get(name):
                found[error] = function
                break
    return found
