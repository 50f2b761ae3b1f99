"""Every flag of every program is passed to that program by some test."""

import argparse
import ast
import re
from dataclasses import fields

import pytest

import ggsmith
from ggsmith._cli.main import _parser
from ggsmith._convert.quantize.mixes import MIXES
from ggsmith._toolchain.patching import cli as prepare
from tests.docs.manual import COMMANDS, PAGES, flags_in
from tests.support.commands import CHECKOUT, GGSMITH, output_of
from tests.support.flag_uses import FlagUses
from tools.engine.options import Options


def subcommands_of(parser):
    return next(action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))


def flags_of(parser):
    """Each as the set of its spellings. The hidden ones share actions, but are flags of their own."""
    for action in parser._actions:
        if action.help == argparse.SUPPRESS:
            yield from ({flag} for flag in action.option_strings)
        elif action.option_strings and action.dest != "help":
            yield set(action.option_strings)


def native_flags(program):
    lines = output_of(CHECKOUT / "build/bin" / program, "--help").splitlines()
    return [flags_in(found[0]) for line in lines if (found := re.match(r" +(-\w+, )?--[\w-]+", line))]


def scons_targets():
    tree = ast.parse((CHECKOUT / "SConstruct").read_text())
    return next(ast.literal_eval(node.value) for node in tree.body if ast.unparse(node).startswith("TARGETS ="))


@pytest.fixture(scope="module")
def programs():
    """`ggsmith bench` hands its flags to ggsmith-bench, so the two are one here."""
    found = {f"ggsmith {name}": list(flags_of(parser)) for name, parser in subcommands_of(_parser()).items()}
    found["ggsmith bench"] = [*native_flags("ggsmith-bench"), {"-hf", "--hf-repo"}]
    found["ggsmith-run"] = native_flags("ggsmith-run")
    found["prepare.py"] = list(flags_of(prepare._parser()))
    for name, parser in subcommands_of(prepare._parser()).items():
        found["prepare.py"] += [{name}, *flags_of(parser)]
    found["scons"] = [{name} for name in (*(option.name for option in fields(Options)), *scons_targets())]
    return found


def named_in_commands(program):
    lines = [command.line.replace("ggsmith-bench", "ggsmith bench") for command in COMMANDS]
    return {flag for line in lines for flag in flags_in(re.sub(r"'.*?'|\".*?\"", "", line.partition(f"{program} ")[2]))}


def untested(programs, sources, shared=()):
    """One spelling of a flag will do, but for those that the manual's commands have."""
    used = FlagUses(sources, shared).by_program()
    used["ggsmith bench"] |= used["ggsmith-bench"]
    missing = [program for program in programs if program not in used]
    for program, flags in programs.items():
        named = named_in_commands(program)
        for spellings in flags:
            absent = spellings if spellings.isdisjoint(used[program]) else spellings & named - used[program]
            missing += [f"{program} {'/'.join(sorted(absent))}"] * bool(absent)
    return missing


def test_every_flag_is_passed_to_its_program_by_a_test(programs):
    files = [path for path in sorted(CHECKOUT.glob("tests/**/*.py")) if not path.samefile(__file__)]
    sources = [path.read_text("utf-8") for path in files if path.name.startswith("test_")]
    shared = [path.read_text("utf-8") for path in files if not path.name.startswith("test_")]
    missing = untested(programs, sources, shared)
    assert not missing, f"no test passes these: {', '.join(missing)}"


def test_a_flag_counts_only_for_the_command_that_gets_it():
    source = """
def edit(*flags):
    return run(*GGSMITH, "edit", *flags)

@pytest.mark.parametrize("flags", [["--pure"], slow(["--size=1MB"])])
def test_it(flags):
    command = [*GGSMITH, "quantize", "a"]
    file = edit("--force")
    assert "--dry-run" in run(*command, file, *flags).stderr  # --keep-split
    run(stock_tool("llama-quantize"), "--imatrix")
"""
    flags = [{flag} for flag in ("--pure", "--size", "--force", "--dry-run", "--keep-split", "--imatrix")]
    programs = {"ggsmith quantize": flags, "ggsmith edit": [{"--force"}, {"--pure"}], "ggsmith info": []}
    assert untested(programs, [source]) == [
        "ggsmith info",
        *(f"ggsmith quantize {flag}" for flag in ("--force", "--dry-run", "--keep-split", "--imatrix")),
        "ggsmith edit --pure",
    ]


def test_the_manuals_commands_have_only_flags_that_their_programs_take(programs):
    for program, flags in programs.items():
        assert named_in_commands(program) - set().union(*flags) <= {"-h", "--help"}, program


def test_a_flag_that_the_manual_explains_exists(programs):
    """Those in the first column of a table."""
    known = set().union(*(spellings for flags in programs.values() for spellings in flags))
    for page in PAGES:
        cells = re.findall(r"^\| (`-.*?) \|", page.read_text("utf-8"), re.MULTILINE)
        assert flags_in(" ".join(cells)) - known == set(), page.name


def test_help_lists_every_flag_that_is_not_hidden(capsys):
    for name, parser in subcommands_of(_parser()).items():
        with pytest.raises(SystemExit, match="0"):
            _parser().parse_args([name, "--help"])
        shown = [action for action in parser._actions if action.help != argparse.SUPPRESS]
        assert flags_in(capsys.readouterr().out) >= {flag for action in shown for flag in action.option_strings}
    assert "--n-depth" in output_of(*GGSMITH, "bench", "--help")


@pytest.mark.parametrize("name", ["convert", "quantize"])
def test_help_lists_every_file_type(name):
    text = subcommands_of(_parser())[name].format_help()
    lists = re.findall(r"(\w+_)(\w+(?:/\w+)+)", text)  # such as q3_k_s/m/l
    shown = {*re.findall(r"\w+", text), *(stem + ending for stem, endings in lists for ending in endings.split("/"))}
    assert MIXES.keys() - shown == set()


def test_every_program_gives_the_same_version(build):
    for program in (GGSMITH, [build / "bin/ggsmith-run"], [build / "bin/ggsmith-bench"]):
        assert output_of(*program, "--version") == f"ggsmith {ggsmith.info()['version']}\n"
