"""Compares a GGUF file with its source. The checks that name a cause come before those that show an effect."""

import importlib.util
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .. import _native
from .._convert.checkpoint import Checkpoint
from .._convert.gguf_file import GgufFile
from .._errors import Error
from .copies import context_for, model_of
from .findings import Findings
from .keys import check_keys
from .probes import PROSE
from .source_tokenizer import SourceTokenizer
from .tensors import check_tensors
from .tokens import check_end_tokens, check_ids, check_token_keys


def check_ready(checkpoint: Checkpoint, logits: bool = True) -> None:
    """Refuses before any long work."""
    for name in ("transformers", "tokenizers", "torch")[: 2 + logits]:
        if not importlib.util.find_spec(name):
            raise Error(f"verifying needs {name}, which is not installed. Run `pip install 'ggsmith[verify]'`.")
    if logits:
        from .reference import check_memory

        check_memory(checkpoint)


def _run_checks(
    checkpoint: Checkpoint, file: GgufFile, logits: bool, threads: int, findings: Findings
) -> dict[str, Any]:
    from .chat import check_templates

    metadata, vocabulary, judge = file.metadata, checkpoint.vocabulary, SourceTokenizer(checkpoint.vocabulary.tokenizer)
    check_keys(metadata, checkpoint.decoder, findings)
    figures: dict[str, Any] = {"tensors": check_tensors(file, checkpoint, threads, findings)}
    check_token_keys(metadata, vocabulary, findings)
    check_end_tokens(metadata, vocabulary, findings)
    figures["templates"] = check_templates(metadata, vocabulary, findings)
    with ExitStack() as stack:
        try:
            model = stack.enter_context(model_of(file, threads))
        except Error as error:
            findings.add(f"the file cannot be loaded: {error}")
            return figures
        figures["texts"] = check_ids(model, metadata, vocabulary, judge, findings)
        if logits:
            from .logits import check_logits

            ids = judge.encode(PROSE)[: min(context_for(file), checkpoint.decoder.sizes.context)]
            figures["logits"] = check_logits(model, file, checkpoint, ids, threads, findings)
    if logits and not checkpoint.is_plain:
        findings.notes.append("transformers ran the source's weights as ggsmith dequantizes or merges them")
    return figures


def compare(checkpoint: Checkpoint, path: Path, logits: bool = True, threads: int | None = None) -> dict[str, Any]:
    file, findings, figures = GgufFile(path), Findings(), dict.fromkeys(("tensors", "texts", "templates", "logits"))
    if file.metadata.get("split.count", 0) not in (0, 1):
        raise Error(f"{path} is one part of a split model. Join the parts with `llama-gguf-split --merge`.")
    if (found := file.metadata.get("general.architecture")) != (wanted := checkpoint.decoder.family.architecture):
        findings.add(f"the key general.architecture is {found}, and should be {wanted}")
    else:
        check_ready(checkpoint, logits)
        figures |= _run_checks(checkpoint, file, logits, _native.thread_count(threads), findings)
    return {"faults": findings.faults, "notes": findings.notes, **figures}
