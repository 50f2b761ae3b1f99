"""Finds what a `$ref` of a JSON schema means. Nothing is fetched."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_NO_BASE = "file:///"  # urljoin resolves relative names only under a scheme that it knows


class References:
    def __init__(self, document: Any) -> None:
        self._bases: dict[int, str] = {}  # by the id of a schema
        self._named: dict[str, Any] = {_NO_BASE: document}
        pending = [(document, _NO_BASE)]
        while pending:
            value, base = pending.pop()
            if isinstance(value, list):
                pending += [(each, base) for each in value]
            elif isinstance(value, dict):
                if isinstance(name := value.get("$id"), str):
                    base, anchor = self._address(base, name)
                    self._named.setdefault(f"{base}#{anchor}" if anchor else base, value)
                if isinstance(name := value.get("$anchor"), str):
                    self._named.setdefault(f"{base}#{name}", value)
                self._bases[id(value)] = base
                pending += [(each, base) for each in value.values()]

    @staticmethod
    def _address(base: str, reference: str) -> tuple[str, str]:
        address, fragment = urldefrag(reference)
        return urljoin(base, address), unquote(fragment)

    def target(self, schema: dict[str, Any]) -> Any:
        reference = schema["$ref"]
        try:
            base, fragment = self._address(self._bases.get(id(schema), _NO_BASE), str(reference))
            if fragment and not fragment.startswith("/"):
                return self._named[f"{base}#{fragment}"]
            found = self._named[base]
            for step in fragment.split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the $ref {reference} is not in it") from None
        return found
