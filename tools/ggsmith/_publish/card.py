"""The model card of a set of files. It is made from their keys, so it says what they say."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from .._binding.handles import GENERATES
from .._convert.checkpoint.hub import is_hub_id
from .._convert.general_keys import HUB
from .._convert.gguf.reader import GgufFile
from .._convert.quantize.importance import CHUNKS_KEY, RECORD_PREFIX
from .._convert.quantize.recipe import CALIBRATED_KEY
from .._generate.loaded_model import LoadedModel
from .markdown import code_block, comparison_table, escaped, one_line

PLOT, CHECKSUMS, MODELFILE, REPORT_ENDING = "quality.png", "SHA256SUMS", "Modelfile", ".verify.json"


def _hub_ids(urls: list[Any], hub: str) -> list[str]:
    ids = (url.removeprefix(hub) for url in urls if isinstance(url, str) and url.startswith(hub))
    return list(filter(is_hub_id, ids))


def _origin_ids(keys: Mapping[str, Any], kind: str, hub: str) -> list[str]:
    return _hub_ids([v for k, v in keys.items() if k.startswith(f"general.{kind}.") and k.endswith(".repo_url")], hub)


def _source_ids(keys: Mapping[str, Any]) -> list[str]:
    return _hub_ids([keys.get("general.source.repo_url")], HUB)


def _front_matter(keys: Mapping[str, Any], pipeline_tag: str) -> str:
    """The files are a quantization of a source on the hub. Otherwise they stand to its base as that source does."""
    source, licenses = _source_ids(keys), str(keys.get("general.license", "")).split(",")
    tags = [tag for tag in keys.get("general.tags", []) if tag not in (pipeline_tag, "safetensors", "onnx")]
    fields = {
        "license": licenses if licenses[1:] else licenses[0],
        "license_name": keys.get("general.license.name"),
        "license_link": keys.get("general.license.link"),
        "base_model": source or _origin_ids(keys, "base_model", HUB),
        "base_model_relation": "quantized" if source else None,
        "datasets": _origin_ids(keys, "dataset", f"{HUB}datasets/"),
        "language": keys.get("general.languages"),
        "pipeline_tag": pipeline_tag,
        "tags": list(dict.fromkeys(["gguf", *tags])),
    }
    stated = {name: list(map(one_line, v)) if isinstance(v, list) else one_line(v) for name, v in fields.items() if v}
    return f"---\n{yaml.safe_dump(stated, sort_keys=False, allow_unicode=True)}---"


def _origin(keys: Mapping[str, Any]) -> str:
    def links(ids: list[str]) -> str:
        return ", ".join(f"[{escaped(each)}]({HUB}{each})" for each in ids)

    source, bases = _source_ids(keys), _origin_ids(keys, "base_model", HUB)
    sentences = [f"GGUF files of {links(source) or 'this model'}, made with ggsmith."]
    sentences += [f"It is based on {links(bases)}."] if bases else []
    if name := keys.get("general.license.name") or keys.get("general.license"):
        link = str(keys.get("general.license.link", ""))
        named = f"[{escaped(name)}]({quote(link, ':/?=%#')})" if link.startswith("https://") else escaped(name)
        sentences.append(f"The source's licence applies: {named}.")
    return " ".join(sentences)


def _method(keys: Mapping[str, Any]) -> str:
    dataset, chunks = keys.get(f"{RECORD_PREFIX}dataset"), keys.get(CHUNKS_KEY)
    text = f" on {chunks} chunks of {escaped(dataset)}" if dataset and chunks else ""
    if keys.get(CALIBRATED_KEY):
        return f"The quantized files were calibrated{text}."
    return f"The quantized files use an importance matrix, measured{text or ' on a text'}."


def _word(path: Path) -> str:
    return shlex.quote(f"./{path.name}" if path.name.startswith("-") else path.name)


@dataclass(frozen=True)
class Card:
    name: str
    suggested: Path  # the file that the commands name
    projector: Path | None
    pipeline_tag: str
    comparison: dict[str, Any]
    test_text: Path | None
    beside: Collection[str]  # the names of the other files that go with it

    def _commands(self) -> list[str]:
        flags = f"-m {_word(self.suggested)}" + (f" --mmproj {_word(self.projector)}" if self.projector else "")
        with LoadedModel(self.suggested) as model:
            generates, chats = model.handle.purpose == GENERATES, model.has_chat_template
        if generates:
            lines = [f"ggsmith run {flags}" + ("" if chats else ' -p "Once upon a time"'), f"llama-server {flags}"]
        elif "score_error" in self.comparison["files"][0]:
            lines = [f'ggsmith embed {flags} --query "A question" -p "A text"', f"llama-server {flags} --reranking"]
        else:
            lines = [f'ggsmith embed {flags} -p "A text"', f"llama-server {flags} --embeddings"]
        if MODELFILE in self.beside:
            lines.append(f"ollama create my-model -f {MODELFILE}" + (" && ollama run my-model" if generates else ""))
        return lines

    def _checks(self) -> list[str]:
        checks = [f"`sha256sum --check --ignore-missing {CHECKSUMS}` checks a download."] * (CHECKSUMS in self.beside)
        if any(name.endswith(REPORT_ENDING) for name in self.beside):
            checks.append(
                "`ggsmith verify` compared each file's tensors, tokenizer and answers with the source's, and found "
                f"no fault. Its reports are the files that end in `{REPORT_ENDING}`."
            )
        return ["## Checks", " ".join(checks)] if checks else []

    def text(self) -> str:
        keys = GgufFile(self.suggested).metadata
        measured_on = (
            escaped(self.test_text.name) if self.test_text else "a short built-in text, so the figures are rough"
        )
        paragraphs = [
            _front_matter(keys, self.pipeline_tag),
            f"# {escaped(self.name)} GGUF",
            _origin(keys),
            "## Files",
            f"Each file was compared with the source on {measured_on}.",
            comparison_table(self.comparison),
            *([_method(keys)] if f"{RECORD_PREFIX}file" in keys else []),
            *([f"For images, each needs the projector {escaped(self.projector.name)}."] if self.projector else []),
            *([f"![The distance from the source against each file's size]({PLOT})"] if PLOT in self.beside else []),
            "## Running",
            code_block("sh", self._commands()),
            *self._checks(),
        ]
        return "\n\n".join(paragraphs) + "\n"
