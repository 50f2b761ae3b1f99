"""Reads constants, structs, defaults and signatures from ggsmith.h, so that each is written only there.

It knows the few forms of declaration that the header uses, and reads one only when it is asked for.
"""

import ctypes
import re
from pathlib import Path
from typing import Any

from .locations import header_path

_NUMBER_TYPES = {
    "bool": ctypes.c_bool,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "size_t": ctypes.c_size_t,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "uint32_t": ctypes.c_uint32,
    "uint64_t": ctypes.c_uint64,
}
_BYTE_TYPES = ("char", "uint8_t")


class Header:
    """A name that the header lacks is a LookupError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = re.sub(r"/\*.*?\*/|\bconst\b|\\\n", " ", path.read_text("utf-8"), flags=re.DOTALL)
        typedefs = re.findall(r"typedef (struct|enum) \{([^{}]*)\} (\w+);", self._text)
        self._enums = {name for kind, _, name in typedefs if kind == "enum"}
        self._struct_bodies = {name: body for kind, body, name in typedefs if kind == "struct"}
        self._structs: dict[str, type[ctypes.Structure]] = {}

    def _find(self, name: str, pattern: str) -> re.Match[str]:
        found = re.search(pattern, self._text)
        if not found:
            raise LookupError(f"{self._path} does not declare {name}")
        return found

    def constant(self, name: str) -> int:
        """A member of an enum, written as a number or as a shift."""
        number, shift = self._find(name, rf"[{{,]\s*{name} = (-?\w+)(?: << (\d+))?\s*[,}}]").groups("0")
        return int(number, 0) << int(shift)

    def string(self, name: str) -> str:
        """A macro that stands for a string."""
        return self._find(name, rf'#define {name} "([^"\\]*)"')[1]

    def _ctype(self, base: str, is_pointer: bool) -> Any:
        if not is_pointer:
            return ctypes.c_int if base in self._enums else _NUMBER_TYPES[base]
        if base in self._struct_bodies:
            return ctypes.POINTER(self.struct(base))
        return ctypes.c_char_p if base in _BYTE_TYPES else ctypes.c_void_p

    def _declared(self, declaration: str) -> list[tuple[str, Any]]:
        """Each name and its type, from such as `char *key_type, *value_type`."""
        base, names = declaration.split(maxsplit=1)
        return [(name.strip(" \n*"), self._ctype(base, "*" in name)) for name in names.split(",")]

    def _fields(self, name: str) -> list[tuple[str, Any]]:
        declarations = self._struct_bodies[name].split(";")[:-1]
        return [field for declaration in declarations for field in self._declared(declaration)]

    def struct(self, name: str) -> type[ctypes.Structure]:
        if name not in self._structs:
            made = type(name, (ctypes.Structure,), {"_fields_": self._fields(name)})
            self._structs.setdefault(name, made)  # ctypes compares types by identity, so threads must agree on one
        return self._structs[name]

    def _literal(self, text: str) -> int | float | None:
        if text == "NULL":
            return None
        if text.startswith("GS_"):
            return self.constant(text)
        return float(text.removesuffix("f")) if "." in text else int(text, 0)

    def defaults(self, name: str) -> dict[str, Any]:
        """The fields of an option struct, with the values of its GS_*_DEFAULTS."""
        listed = self._find(f"defaults for {name}", rf"#define GS_\w+_DEFAULTS\s+\{{sizeof\({name}\),([^}}]*)\}}")[1]
        values = [ctypes.sizeof(self.struct(name)), *(self._literal(text.strip()) for text in listed.split(","))]
        return {field: value for (field, _), value in zip(self._fields(name), values, strict=True)}

    def options(self, name: str, **changes: Any) -> ctypes.Structure:
        """An option struct that starts from its defaults."""
        fields = self.defaults(name)
        unknown = changes.keys() - fields.keys()  # which ctypes would take in silence
        if unknown:
            raise LookupError(f"{name} has no field {min(unknown)}")
        return self.struct(name)(**fields | changes)

    def signature(self, name: str) -> tuple[Any, list[Any]]:
        """The result's type and the parameters'. A pointer comes back as an address: some strings have no end mark."""
        base, star, listed = self._find(name, rf"GS_API\s+(\w+)\s+(\*?){name}\(([^()]*)\);").groups()
        parameters = [] if listed == "void" else [self._declared(each)[0][1] for each in listed.split(",")]
        if star:
            return ctypes.c_void_p, parameters
        return None if base == "void" else self._ctype(base, is_pointer=False), parameters


HEADER = Header(header_path())
