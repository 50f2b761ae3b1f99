"""Finds, by reading the tests, the words that they pass to each program.

A command line is a call, a list or a tuple that starts with a program. Its words are the strings that can reach it:
through variables, `parametrize`, fixtures, and the parameters and results of the tests' own functions.
"""

import ast
import re
from collections import defaultdict

_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_PROGRAMS = {r"(.*/)?(ggsmith-run|ggsmith-bench|prepare\.py)": r"\2", "SCons": "scons"}


def _names_in(target):
    return [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]


def _name_of(function):
    return function.id if isinstance(function, ast.Name) else getattr(function, "attr", None)


def _elements(node):
    if isinstance(node, ast.Call):
        return [*node.args, *(keyword.value for keyword in node.keywords)]
    return node.elts if isinstance(node, ast.List | ast.Tuple) else []


class _Scope:
    def __init__(self, outer):
        self.outer = outer
        self.values = defaultdict(list)  # what each name may hold
        self.arguments = defaultdict(list)  # what callers give for each parameter


class FlagUses:
    def __init__(self, sources, shared):
        """`shared` are the sources whose names the others import, or take as fixtures."""
        self._scopes, self._functions, self._methods, everywhere = {}, {}, defaultdict(list), _Scope(None)
        for source in shared:
            self._read(ast.parse(source), everywhere)
        for source in sources:
            self._read(ast.parse(source), _Scope(everywhere))
        for call in (node for node in self._scopes if isinstance(node, ast.Call)):
            for function in self._called_by(call):
                self._pass_arguments(call, function)

    def _read(self, node, scope):
        self._scopes[node] = scope
        match node:
            case ast.FunctionDef() | ast.Lambda():
                scope.values[getattr(node, "name", "")].append(node)
                scope = self._functions[node] = _Scope(scope)
            case ast.ClassDef():
                for method in node.body:
                    self._methods[getattr(method, "name", None)].append(method)
                scope = _Scope(scope)
            case ast.Assign() | ast.AugAssign() | ast.NamedExpr():
                for target in getattr(node, "targets", None) or [node.target]:
                    for name in _names_in(target):
                        scope.values[name].append(node.value)
            case ast.For() | ast.comprehension():
                for name in _names_in(node.target):
                    scope.values[name].append(node.iter)
            case ast.Call(func=ast.Attribute(attr="parametrize"), args=[names, cases, *_]):
                for name in re.findall(r"\w+", ast.unparse(names)):
                    scope.values[name].append(cases)
        for child in ast.iter_child_nodes(node):
            self._read(child, scope)

    def _called_by(self, call):
        """To call a fixture is to call the function that it makes."""
        found = self._lookup(call.func) if isinstance(call.func, ast.Name) else self._methods[_name_of(call.func)]
        for function in (each for each in found if isinstance(each, _FUNCTIONS)):
            is_fixture = any("fixture" in ast.unparse(each) for each in getattr(function, "decorator_list", []))
            yield from (each for each in function.body if isinstance(each, _FUNCTIONS)) if is_fixture else [function]

    def _pass_arguments(self, call, function):
        parameters, given = function.args, self._functions[function].arguments
        for place, argument in enumerate(call.args, isinstance(call.func, ast.Attribute)):  # after self
            if parameter := parameters.args[place] if place < len(parameters.args) else parameters.vararg:
                given[parameter.arg].append(argument)
        for keyword in call.keywords:
            given[keyword.arg].append(keyword.value)
            if parameters.kwarg:
                given[parameters.kwarg.arg].append(keyword.value)

    def _lookup(self, name, with_arguments=False):
        scope = self._scopes[name]
        while scope:
            if name.id in scope.values or name.id in scope.arguments:
                return scope.values.get(name.id, []) + scope.arguments.get(name.id, []) * with_arguments
            scope = scope.outer
        return []

    def _reaching(self, nodes, with_arguments):
        """The result of one of the tests' functions holds its own words, but not those of all its callers."""
        seen, pending = set(), [(node, with_arguments) for node in nodes]
        while pending:
            if (step := pending.pop()) in seen:
                continue
            seen.add(step)
            match step:
                case ast.Name("GGSMITH"), _:  # its -m is Python's
                    pass
                case ast.Name() as name, bound:
                    pending += [(each, bound) for each in self._lookup(name, bound)]
                case ast.FunctionDef() as function, _:
                    pending += [
                        (each, False) for each in ast.walk(function) if isinstance(each, ast.Return | ast.Yield)
                    ]
                case ast.Call(func=ast.Name() as name), _ if self._lookup(name) and name.id != "slow":
                    pending.append((name, False))
                case node, bound:
                    pending += [(each, bound) for each in ast.iter_child_nodes(node)]
        return {node for node, _ in seen}

    def _texts(self, nodes, with_arguments):
        reached = self._reaching(nodes, with_arguments)
        return {node.value for node in reached if isinstance(node, ast.Constant) and isinstance(node.value, str)}

    def _named_programs(self, node):
        match node, _elements(node):
            case _, [ast.Starred(ast.Name("GGSMITH")), command, *_]:
                return {f"ggsmith {word}" for word in self._texts([command], False)}
            case ast.Call(func=ast.Name("in_process")), [command, *_]:
                return {f"ggsmith {word}" for word in self._texts([command], False)}
            case _, [ast.Attribute(attr="executable"), first, *rest]:
                heads = [first, *rest[:1]]
            case _, [first, *_] if not isinstance(first, ast.Starred):
                heads = [first]
            case _:
                heads = []
        texts = self._texts(heads, False)
        return {re.sub(*rule, text) for rule in _PROGRAMS.items() for text in texts if re.fullmatch(rule[0], text)}

    def _programs(self, node):
        """Those that it names, or that start the list which it begins with."""
        starts = [each for each in _elements(node)[:1] if isinstance(each, ast.Starred)]
        return {name for each in (node, *self._reaching(starts, False)) for name in self._named_programs(each)}

    def by_program(self):
        words = defaultdict(set)
        for node in self._scopes:
            for program in self._programs(node) if _elements(node) else ():
                texts = self._texts(_elements(node), True)
                words[program] |= {word.partition("=")[0] for text in texts for word in text.split()}
        return words
