"""Compares a GGUF file with its source. The checks that name a cause come before those that show an effect."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .._binding.library import thread_count
from .._convert.gguf.reader import GgufFile
from .._convert.source_model import Checkpoint
from .._convert.towers.minicpm import MINICPM_V
from .._errors import Error, check_installed
from .._generate.session import Session
from .copies import context_for
from .findings import Findings
from .keys import check_keys, check_projector_keys
from .probes import PROSE
from .source_tokenizer import SourceTokenizer
from .tensors import check_tensors, wanted_projector_tensors, wanted_tensors
from .tokens import check_end_tokens, check_ids, check_token_keys


def check_ready(logits: bool = True) -> None:
    """Refuses before any long work."""
    needed = ["transformers", "tokenizers", "torch"] if logits else ["transformers", "tokenizers"]
    for name in needed:
        check_installed("verifying", name, "verify")


def _check_contents(
    checkpoint: Checkpoint, file: GgufFile, projector: GgufFile | None, threads: int, findings: Findings
) -> dict[str, Any]:
    """All that needs no model to run."""
    from .chat import check_templates

    metadata, vocabulary = file.metadata, checkpoint.vocabulary
    lacking = checkpoint.encoder.lacking_in(metadata) if checkpoint.encoder else {}
    if lacking:
        findings.notes.append(f"the file lacks keys that only ggsmith writes: {', '.join(lacking)}")
    check_keys(metadata | lacking, checkpoint, findings)
    figures: dict[str, Any] = {
        "tensors": check_tensors(file, wanted_tensors(file, checkpoint), checkpoint, threads, findings)
    }
    check_token_keys(metadata, vocabulary, findings)
    if not checkpoint.encoder:
        check_end_tokens(metadata, vocabulary, findings)
    if projector:
        check_projector_keys(projector.metadata, checkpoint, findings)
        wanted = wanted_projector_tensors(projector, checkpoint)
        figures["projector_tensors"] = check_tensors(projector, wanted, checkpoint, threads, findings)
    elif checkpoint.vision:
        findings.notes.append("no projector was checked")
    return figures | {"templates": check_templates(metadata, vocabulary, findings)}


def _check_answers(
    checkpoint: Checkpoint, file: GgufFile, projector: GgufFile | None, logits: bool, threads: int, findings: Findings
) -> dict[str, Any]:
    judge = SourceTokenizer(checkpoint.vocabulary.tokenizer)
    with ExitStack() as stack:
        try:
            mmproj = projector.path if projector else None
            model = stack.enter_context(
                Session(file.path, mmproj=mmproj, context=context_for(file), threads=threads, device="CPU")
            )
        except Error as error:
            findings.add(f"the file cannot be loaded: {error}")
            return {}
        figures: dict[str, Any] = {"texts": check_ids(model, file.metadata, checkpoint.vocabulary, judge, findings)}
        if not logits:
            return figures
        from .._convert.calibration.stages import torch_threads
        from .embeddings import check_results
        from .images import check_images
        from .likeness import check_likeness
        from .logits import check_logits
        from .reference import Reference, reads_it_itself

        if projector and checkpoint.vision is MINICPM_V:
            findings.notes.append(
                "transformers has no class for this tower, so only its keys and tensors were compared"
            )
            projector = None
        if not reads_it_itself(checkpoint):
            findings.notes.append("transformers ran the source's weights as ggsmith reads them")
        stack.enter_context(torch_threads(threads))
        if checkpoint.encoder:
            kind = "scores" if checkpoint.encoder.ranks else "vectors"
            return figures | {kind: check_results(model, file, checkpoint, threads, findings)}
        reference = Reference(checkpoint, with_tower=bool(projector))
        ids = judge.encode(PROSE)[: min(context_for(file), checkpoint.decoder.sizes.context)]
        figures["logits"] = check_logits(model, file, checkpoint, reference, ids, threads, findings)
        if checkpoint.like and not findings.faults:
            check_likeness(model, file, checkpoint, reference, ids, findings)
        if projector and figures["logits"]:
            figures["images"] = check_images((file, projector), checkpoint, reference, threads, findings)
    return figures


def compare(
    checkpoint: Checkpoint, path: Path, mmproj: Path | None, logits: bool = True, threads: int | None = None
) -> dict[str, Any]:
    file, projector, findings = GgufFile.joined(path), GgufFile(mmproj) if mmproj else None, Findings()
    figures = dict.fromkeys(("tensors", "texts", "templates", "logits", "projector_tensors", "images"))
    if checkpoint.encoder:
        figures["scores" if checkpoint.encoder.ranks else "vectors"] = None
    found = file.metadata.get("general.architecture")
    if found == "clip":
        raise Error(f"{path} is a projector. Give the text model here, and this file with --mmproj.")
    checkpoint.decoder.accept_architecture(found)
    wanted = checkpoint.decoder.family.architecture
    if found != wanted:
        findings.add(f"the key general.architecture is {found}, and should be {wanted}")
    else:
        check_ready(logits)
        threads = thread_count(threads)
        figures |= _check_contents(checkpoint, file, projector, threads, findings)
        figures |= _check_answers(checkpoint, file, projector, logits, threads, findings)
    return {"faults": findings.faults, "notes": findings.notes, **figures}
