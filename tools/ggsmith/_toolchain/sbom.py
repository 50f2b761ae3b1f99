"""A software bill of materials in SPDX 2.3's JSON. The same inputs give the same bytes."""

import json
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .archives import timestamp

FILE_NAME = "sbom.spdx.json"
_UNKNOWN = "NOASSERTION"
_POINT_AT_PACKAGE = ("BUILD_TOOL_OF", "PATCH_APPLIED")  # the other relationships start from it


@dataclass(frozen=True)
class Component:
    name: str
    relationship: str = "CONTAINS"  # or STATIC_LINK, DYNAMIC_LINK, GENERATED_FROM, BUILD_TOOL_OF, PATCH_APPLIED
    version: str | None = None
    licence: str = _UNKNOWN  # an SPDX expression
    location: str = _UNKNOWN
    sha256: str | None = None
    note: str | None = None


def _describe_checkout(record: Mapping[str, Any]) -> str | None:
    changes = ", with changes that are not committed" * bool(record.get("dirty"))
    return f"From commit {record['commit']}{changes}." if record.get("commit") else None


def product(name: str, version: str | None, checkout: Mapping[str, Any], licence: str = _UNKNOWN) -> Component:
    """`checkout` is from provenance.checkout_record."""
    return Component(name, version=version, licence=licence, note=_describe_checkout(checkout))


def of_sources(records: Mapping[str, Mapping[str, Any]]) -> Iterator[Component]:
    """Each source, and its patches. The records are from provenance.source_record."""
    for name, record in records.items():
        is_url = re.match(r"(https?|ssh|git)://", record.get("git", ""))
        location = f"git+{record['git']}@{record['rev']}" if is_url else _UNKNOWN
        version = record["rev"] or record.get("commit")
        yield Component(name, "GENERATED_FROM", version, location=location, note=_describe_checkout(record))
        yield from (Component(each["name"], "PATCH_APPLIED", sha256=each["sha256"]) for each in record["patches"])


def _package(identifier: str, component: Component) -> dict[str, Any]:
    fields = {
        "SPDXID": identifier,
        "name": component.name,
        "versionInfo": component.version,
        "downloadLocation": component.location,
        "filesAnalyzed": False,
        "licenseDeclared": component.licence,
        "checksums": component.sha256 and [{"algorithm": "SHA256", "checksumValue": component.sha256}],
        "comment": component.note,
    }
    return {key: value for key, value in fields.items() if value is not None}


def document(title: str, package: Component, components: Sequence[Component]) -> str:
    own = "SPDXRef-0"
    packages, relationships = [_package(own, package)], [("SPDXRef-DOCUMENT", "DESCRIBES", own)]
    for number, each in enumerate(components, 1):
        packages.append(_package(other := f"SPDXRef-{number}", each))
        first, second = (other, own) if each.relationship in _POINT_AT_PACKAGE else (own, other)
        relationships.append((first, each.relationship, second))
    keys = ("spdxElementId", "relationshipType", "relatedSpdxElement")
    content = {
        "spdxVersion": "SPDX-2.3",
        "dataLicense": "CC0-1.0",
        "SPDXID": "SPDXRef-DOCUMENT",
        "name": title,
        "creationInfo": {
            "created": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(timestamp())),
            "creators": ["Tool: ggsmith"],
        },
        "packages": packages,
        "relationships": [dict(zip(keys, each, strict=True)) for each in relationships],
    }
    namespace = uuid.uuid5(uuid.NAMESPACE_URL, json.dumps(content)).urn
    return json.dumps(content | {"documentNamespace": namespace}, indent=1) + "\n"
