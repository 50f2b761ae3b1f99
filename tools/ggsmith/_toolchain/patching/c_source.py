"""What a C or C++ file includes, declares and uses, read from its tokens. No preprocessor runs, so both sides of an
#if count, and a type's name stands for itself."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_STRING = r"""R"(?P<fence>\w*)\(.*?\)(?P=fence)"|"(?:\\.|[^"\\\n])*"|(?<![0-9a-fA-F])'(?:\\.|[^'\\\n])*\'"""
_COMMENT_OR_STRING = re.compile(rf"(?P<comment>//[^\n]*|/\*.*?\*/)|{_STRING}", re.S)
_TOKEN = re.compile(rf"{_STRING}|\w+|->|::|\.\.\.|\S", re.S)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)[ \t]*(.*)", re.M)

_BUILT_IN = {"void", "char", "short", "int", "long", "float", "double", "signed", "unsigned", "bool"}
_IGNORED = {"extern", "static", "inline", "struct", "union", "enum", "class", "restrict", "__restrict", "__restrict__"}
_NESTING = {"(": 1, "[": 1, "{": 1, "<": 1, ")": -1, "]": -1, "}": -1, ">": -1}

Tokens = list[str]


@dataclass(frozen=True)
class Function:
    name: str
    result: str
    parameters: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.result} {self.name}({', '.join(self.parameters) or 'void'})"


@dataclass(frozen=True)
class File:
    includes: list[str]
    functions: list[Function]
    defined: set[str]  # the functions that have a body here
    macros: set[str]
    used: set[str]  # names that are called or passed on, but not as members


def _closing(tokens: Tokens, start: int) -> int:
    opener, depth = tokens[start], 0
    for index in range(start, len(tokens)):
        depth += (tokens[index] == opener) - (tokens[index] == {"(": ")", "{": "}"}[opener])
        if not depth:
            return index
    return len(tokens)


def _split(tokens: Tokens) -> list[Tokens]:
    parts: list[Tokens] = [[]]
    depth = 0
    for token in tokens:
        depth += _NESTING.get(token, 0)
        if token == "," and not depth:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _type(tokens: Tokens) -> str:
    """Leaves out what no caller can notice: names, defaults, tags, and `const` on the value itself."""
    words, has_type = [], False
    for token, following in zip(tokens, [*tokens[1:], ""], strict=True):
        is_name = token.isidentifier() and token not in (*_BUILT_IN, "const", "volatile")
        if token == "=":
            break
        if token not in _IGNORED and not (is_name and has_type):
            words.append(token)
            has_type |= is_name or token in _BUILT_IN
        if token in (",", "::", "<") or (token == "(" and following not in "*&"):
            has_type = False
    text = re.sub(r"\[[^]]*\]", "*", " ".join(words), count=1)
    text = re.sub(r"^([\w ]+?) const\b", r"const \1", text)
    text = re.sub(r"\b(unsigned|long|short) int\b", r"\1", text).removesuffix(" const")
    text = re.sub(r" ?(::|<) ?| ([>,)])|(\() ", r"\1\2\3", text)
    return text if re.search(r"[*&]", text) else text.removeprefix("const ")


def _function(tokens: Tokens) -> Function | None:
    """Sees through macros in capitals: API int f(), API(int) f(), and DEPRECATED(int f(), "why")."""
    result: Tokens = []
    index = 0
    while index < len(tokens) - 1 and tokens[index] not in ("typedef", "using", "=", "operator"):
        token = tokens[index]
        if tokens[index + 1] != "(":
            result.append(token)
            index += 1
            continue
        end = _closing(tokens, index + 1)
        inside = tokens[index + 2 : end]
        if not token.isupper() and token not in ("__attribute__", "__declspec"):
            if not result or not token.isidentifier() or inside[:1] == ["*"] or result[-1] in ("::", "~"):
                return None
            types = [word for word in result if word.isidentifier() and word not in (*_IGNORED, "const")]
            kept = [word for word in types if not word.isupper()] or types[-1:]
            result = [word for word in result if word in kept or word not in types]
            parameters = tuple(_type(part) for part in _split(inside) if part not in ([], ["void"]))
            return Function(token, _type(result), parameters)
        if token.isupper() and (wrapped := _function(_split(inside)[0])):
            return wrapped
        if token.isupper() and all(word.isidentifier() or word == "*" for word in inside):
            result += inside
        index = end + 1
    return None


def _statements(tokens: Tokens) -> Iterator[tuple[Tokens, bool]]:
    """Those at the top, through `extern "C"` and namespaces, each with whether a body follows."""
    statement: Tokens = []
    index = 0
    while index < len(tokens):
        token = tokens[index]
        if token in (";", "{", "}"):
            is_body = token == "{" and not ("namespace" in statement or statement[-1:] == ['"C"'])
            yield statement, is_body
            statement, index = [], _closing(tokens, index) if is_body else index
        else:
            statement.append(token)
        index += 1


def read(path: Path) -> File:
    text = path.read_text("utf-8-sig", "replace").replace("\\\n", " ")
    text = _COMMENT_OR_STRING.sub(lambda match: " " if match["comment"] else match[0].replace("\n", " "), text)
    directives = _DIRECTIVE.findall(text)
    includes = [rest[1:].replace(">", '"').partition('"')[0] for kind, rest in directives if kind == "include"]
    macros = [rest for kind, rest in directives if kind == "define"]

    tokens = [match[0] for match in _TOKEN.finditer(_DIRECTIVE.sub("", text))]
    statements = (([t for t in each if t[-1] != '"'], body) for each, body in _statements(tokens))
    found = [(function, body) for statement, body in statements if (function := _function(statement))]

    tokens += [match[0] for macro in macros for match in _TOKEN.finditer(f"; {macro} ;")]
    neighbours = zip(tokens, tokens[1:], tokens[2:], strict=False)
    return File(
        includes,
        [function for function, _ in found],
        {function.name for function, has_body in found if has_body},
        {re.split(r"\W", macro)[0] for macro in macros},
        {name for before, name, after in neighbours if before not in (".", "->") and after in "(),;}"},
    )
