"""What Python reads from ggsmith.h, judged by the C compiler."""

import ctypes
import re

import pytest

from ggsmith._binding.header import HEADER, Header
from ggsmith._binding.library import library
from tests.support.commands import CHECKOUT, output_of

INCLUDE = CHECKOUT / "native/include"


@pytest.fixture(scope="module")
def declared():
    """The header's own part of the preprocessor's output."""
    text = output_of("cc", "-E", "-P", INCLUDE / "ggsmith.h")
    return text[text.rindex("enum", 0, text.index("GS_MAX_THREADS")) :]


@pytest.fixture
def assert_c_agrees(tmp_path):
    def check(values, variables=""):
        """The keys are C expressions."""
        prints = "".join(f'printf("%.17g\\n", (double)({expression}));\n' for expression in values)
        source = f"#include <ggsmith.h>\n#include <stdio.h>\nint main(void) {{\n{variables}\n{prints}}}\n"
        output_of("cc", f"-I{INCLUDE}", "-x", "c", "-", "-o", tmp_path / "probe", input=source)
        assert values
        assert dict(zip(values, map(float, output_of(tmp_path / "probe").split()), strict=True)) == values

    return check


def test_constants(declared, assert_c_agrees):
    assert_c_agrees({name: HEADER.constant(name) for name in re.findall(r"\bGS_\w+", declared)})


def test_struct_layouts(declared, assert_c_agrees):
    values = {}
    for name in re.findall(r"typedef struct \{.*?\} (\w+);", declared, re.DOTALL):
        struct = HEADER.struct(name)
        values[f"sizeof({name})"] = ctypes.sizeof(struct)
        for field, _ in struct._fields_:
            values[f"offsetof({name}, {field})"] = getattr(struct, field).offset
            values[f"sizeof((({name} *)0)->{field})"] = getattr(struct, field).size
    assert_c_agrees(values)


def test_defaults(assert_c_agrees):
    values, variables = {}, ""
    for macro, name in re.findall(r"#define (\w+_DEFAULTS) \{sizeof\((\w+)\)", (INCLUDE / "ggsmith.h").read_text()):
        variables += f"{name} a_{name} = {macro};\n"
        options = HEADER.options(name)
        for field, kind in options._fields_:
            value = getattr(options, field)
            if kind in (ctypes.c_char_p, ctypes.c_void_p) or hasattr(kind, "contents"):
                values[f"a_{name}.{field} != NULL"] = bool(value)
            else:
                values[f"a_{name}.{field}"] = value
    assert_c_agrees(values, variables)


def test_every_function_gets_a_signature(declared):
    functions = re.findall(r"\b(gs_\w+)\(([^)]*)\);", declared)
    assert len(functions) == declared.count("visibility")
    for name, parameters in functions:
        assert len(getattr(library(), name).argtypes) == (0 if parameters == "void" else parameters.count(",") + 1)


def test_a_changed_header_changes_the_binding(tmp_path):
    text = (INCLUDE / "ggsmith.h").read_text()
    text = text.replace("uint64_t seed;", "uint64_t seed;\n    int32_t added;").replace("0.8f, 0}", "0.8f, 0, 7}")
    text = text.replace("GS_API int32_t gs_default_threads(void)", "GS_API int64_t gs_default_threads(bool all)")
    (tmp_path / "ggsmith.h").write_text(text + "GS_API void gs_watch(void (*unread)(int));\n")
    header = Header(tmp_path / "ggsmith.h")
    assert header.options("gs_sampling").added == 7
    assert header.signature("gs_default_threads") == (ctypes.c_int64, [ctypes.c_bool])


def test_a_misspelt_name_is_refused():
    with pytest.raises(LookupError, match="GS_MAX_THREAD"):
        HEADER.constant("GS_MAX_THREAD")
    with pytest.raises(LookupError, match="temprature"):
        HEADER.options("gs_sampling", temprature=1)
