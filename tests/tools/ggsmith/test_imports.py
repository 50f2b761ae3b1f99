"""What may import what. Imports inside functions and those for type checkers count too."""

import ast
import graphlib
import importlib.util
import sys

import pytest

from tests.support.commands import CHECKOUT, output_of

FOLDERS = {
    "ggsmith": "tools/ggsmith",
    "ggsmith._convert": "convert",
    "tools.engine": "tools/engine",
    "tools.bench": "tools/bench",
}

# A part of the package imports only from earlier rows.
LAYERS = [
    ["_errors", "_names"],
    ["_console"],
    ["_binding", "_toolchain"],
    ["_generate", "_audit"],
    ["_convert", "_serve", "_package"],
    ["_verify"],
    ["_publish"],
    ["_api"],
    ["_cli"],
    ["__main__"],
]


def named_in(path, package):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_in(folders):
    """For each module, the modules that it imports. Another project's are known by their first word."""
    named = {}
    for top, folder in folders.items():
        for path in folder.rglob("*.py"):
            package = ".".join([top, *path.parent.relative_to(folder).parts])
            named[package if path.stem == "__init__" else f"{package}.{path.stem}"] = list(named_in(path, package))

    def module_of(name):
        name = name.replace("tools.ggsmith", "ggsmith")  # as the build names it
        while name not in named and "." in name:
            name = name.rpartition(".")[0]
        return name

    return {module: set(map(module_of, names)) - {module} for module, names in named.items()}


def between_siblings(imports):
    """Each import, as one between the two files or folders at which its ends' paths part."""
    edges = {}
    for module, imported in imports.items():
        for other in imported:
            ours, theirs = [*module.split("."), "__init__"], [*other.split("."), "__init__"]
            depth = 1 + next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
            edges.setdefault(".".join(ours[:depth]), set()).add(".".join(theirs[:depth]))
    return edges


def cycle_in(imports):
    """A cycle of modules is also one of siblings, in the lowest folder that holds them all."""
    try:
        graphlib.TopologicalSorter(between_siblings(imports)).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


@pytest.fixture(scope="module")
def imports():
    return imports_in({top: CHECKOUT / folder for top, folder in FOLDERS.items()})


def test_no_modules_or_packages_import_each_other(imports):
    assert cycle_in(imports) is None


@pytest.mark.parametrize(
    ("files", "members"),
    [
        ({"a.py": "from . import b", "b.py": "def f():\n    from .a import x"}, {"top.a", "top.b"}),
        ({"__init__.py": "from .a import x", "a.py": "from . import TABLE"}, {"top.__init__", "top.a"}),
        ({"a/x.py": "import top.b.x", "a/y.py": "", "b/x.py": "", "b/y.py": "from ..a import y"}, {"top.a", "top.b"}),
    ],
    ids=["inside a function", "through a package's own file", "of packages but not of modules"],
)
def test_a_cycle_is_found(tmp_path, files, members):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert set(cycle_in(imports_in({"top": tmp_path}))) == members


def test_each_part_imports_only_from_lower_layers(imports):
    level = {f"ggsmith.{part}": number for number, parts in enumerate(LAYERS) for part in parts}
    level["ggsmith.__init__"] = len(LAYERS)
    for part, imported in between_siblings(imports).items():
        if part.startswith("ggsmith.") and part.count(".") == 1:
            assert [other for other in imported if level[other] >= level[part]] == [], part


def test_only_the_binding_uses_ctypes(imports):
    users = {module.rpartition(".")[0] for module, imported in imports.items() if "ctypes" in imported}
    assert users == {"ggsmith._binding"}


def test_the_toolchain_needs_only_the_standard_library(imports):
    modules = [module for module in imports if module.startswith("ggsmith._toolchain")]
    program = "; ".join(f"import tools.{module}" for module in modules)
    loaded = output_of(sys.executable, "-S", "-c", f"{program}; import sys; print(*sys.modules)", cwd=CHECKOUT).split()
    assert "tools.ggsmith._toolchain.cpus" in loaded and "tools.ggsmith._binding" not in loaded
