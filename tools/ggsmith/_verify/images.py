"""Compares what a projector does with transformers: pixel values, image embeddings, and logits after an image."""

import math
from typing import Any

import numpy as np
import transformers
from PIL import Image

from .._convert.checkpoint.tensor import Array
from .._convert.gguf.reader import GgufFile
from .._convert.source_model import Checkpoint
from .._generate.prompts import MARKER, bitmap_of
from .._generate.session import Session
from .copies import exact_copy, first_layers, is_small
from .findings import Findings
from .logits import TOLERANCE, figures_of, relative_errors
from .reference import Reference, quietly
from .tensors import wanted_projector_tensors, wanted_tensors

# The first also runs through the model: a wide one, which gets few tiles.
SIZES = ((431, 97), (150, 211), (64, 64))
PROMPT, ROWS_AFTER_IMAGE = f"Look: {MARKER} What does this picture show?", 5
PIXEL_TOLERANCE, EMBEDDING_TOLERANCE = 1e-4, 5e-3
# Of a large text model in the second run. They include every kind of layer, and those that a tower adds to.
EXACT_LAYERS = 6

_PROCESSORS = {
    "llava_next": "LlavaNext",
    "gemma3": "Gemma3",
    "gemma4": "Gemma4",
    "gemma4_unified": "Gemma4",
    "idefics3": "Idefics3",
    "smolvlm": "SmolVLM",
    "qwen2_vl": "Qwen2VL",
    "qwen2_5_vl": "Qwen2VL",
    "qwen3_vl": "Qwen2VL",
    "qwen3_vl_moe": "Qwen2VL",
    "qwen3_5": "Qwen2VL",
    "qwen3_5_moe": "Qwen2VL",
    "qwen4_exp": "Qwen2VL",
    "qwen4_moe": "Qwen2VL",
}
_MODEL_INPUTS = ("pixel_values", "pixel_attention_mask", "image_sizes", "image_grid_thw", "image_position_ids")


def _picture(width: int, height: int) -> Image.Image:
    """Patches of colour under fine noise, so that a wrong filter or a shift of one pixel shows."""
    generator = np.random.default_rng(0)
    coarse = generator.integers(0, 200, (height // 16 + 1, width // 16 + 1, 3)).repeat(16, 0).repeat(16, 1)
    return Image.fromarray((coarse[:height, :width] + generator.integers(0, 56, (height, width, 3))).astype(np.uint8))


def _processed(checkpoint: Checkpoint, picture: Image.Image) -> dict[str, Any]:
    settings, model_type = checkpoint.projector.processor, checkpoint.projector.config.get("model_type")
    named = str(settings.get("image_processor_type", "CLIP" if settings.get("do_center_crop") else "Siglip"))
    kind = _PROCESSORS.get(model_type) or next((k for k in ("Llava", "Siglip") if named.startswith(k)), "CLIP")
    fields, keys = settings.fields, checkpoint.projector.metadata
    if keys["clip.projector_type"] == "pixtral":  # the processor around it asks for whole tokens
        patch, merge = keys["clip.vision.patch_size"], keys.get("clip.vision.spatial_merge_size", 1)
        assert isinstance(patch, int) and isinstance(merge, int)
        kind, fields = "Pixtral", fields | {"patch_size": patch * merge}
    if model_type == "gemma4_unified":  # its own class needs torchvision, and only joins the patches of each token
        fields = fields | {"patch_size": fields["patch_size"] * fields["pooling_kernel_size"], "pooling_kernel_size": 1}
    with quietly(checkpoint):
        found = getattr(transformers, f"{kind}ImageProcessorPil").from_dict(fields)([picture], return_tensors="pt")
    return {name: found[name] for name in _MODEL_INPUTS if name in found}


def _source_pixels(inputs: dict[str, Any], checkpoint: Checkpoint) -> Array:
    """In the order of gs_prepare_image."""
    pixels = np.asarray(inputs["pixel_values"])
    if "image_grid_thw" in inputs:  # [row, column, row in a token, column in a token, channel, frame, y, x]
        (_, rows, columns), patch = (
            inputs["image_grid_thw"][0].tolist(),
            checkpoint.projector.processor.get("patch_size"),
        )
        pixels = pixels.reshape(rows // 2, columns // 2, 2, 2, 3, 2, patch, patch).transpose(5, 4, 0, 2, 6, 1, 3, 7)[0]
    if "image_position_ids" in inputs:  # [patch, y, x, channel], row by row and then padded
        columns, rows = (inputs["image_position_ids"][0].amax(0) + 1).tolist()
        patch = math.isqrt(pixels.shape[-1] // 3)
        pixels = pixels[0, : rows * columns].reshape(rows, columns, patch, patch, 3).transpose(4, 0, 2, 1, 3)
    is_tiled = checkpoint.projector.metadata["clip.projector_type"] == "idefics3"
    return (np.roll(pixels, 1, axis=1) if is_tiled else pixels).ravel()  # there the overview comes last


def engine_pixels(model: Session, picture: Image.Image) -> Array:
    pixels = np.empty(model.projector.count_pixel_values(*picture.size), np.float32)
    model.projector.prepare_image(bitmap_of(picture), pixels)
    return pixels


def _pixel_error(model: Session, checkpoint: Checkpoint, findings: Findings) -> float | None:
    errors = []
    for picture in (_picture(*size) for size in SIZES):
        got, want = engine_pixels(model, picture), _source_pixels(_processed(checkpoint, picture), checkpoint)
        subject = f"the pixel values of a {picture.width} x {picture.height} picture"
        if got.size != want.size:
            findings.add(f"{subject} are {got.size}, and should be {want.size}")
            return None
        error = float(np.abs(got - want).max())
        if error > PIXEL_TOLERANCE:
            findings.add(f"{subject} are off by {error:.3g}")
            return None
        errors.append(error)
    return max(errors)


def _embedding_error(got: Array, want: Array) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want)) if got.shape == want.shape else 1.0


def _logits_after(model: Session, picture: Image.Image) -> tuple[list[int], Array]:
    prompt = model.prompt(PROMPT, [picture])
    model.reset()
    return prompt.ids, model.eval(prompt, wanted=ROWS_AFTER_IMAGE)


def check_images(
    files: tuple[GgufFile, GgufFile],
    checkpoint: Checkpoint,
    reference: Reference,
    threads: int,
    findings: Findings,
) -> dict[str, Any]:
    """The files are the text model, then the projector. Files that are off run again with exact values."""
    picture, figures = _picture(*SIZES[0]), dict.fromkeys(("largest_pixel_error", "embedding_error", "logits"))
    inputs = _processed(checkpoint, picture)
    with Session(files[0].path, mmproj=files[1].path, threads=threads, device="CPU") as model:
        pixel_error = _pixel_error(model, checkpoint, findings)
        if pixel_error is None:
            return figures
        embeddings, want_embeddings = model.embed_image(picture), reference.embeddings(inputs)
        error = _embedding_error(embeddings, want_embeddings)
        figures |= {"largest_pixel_error": pixel_error, "embedding_error": error}
        if len(embeddings) != len(want_embeddings):
            findings.add(f"a picture has {len(embeddings)} tokens, and should have {len(want_embeddings)}")
            return figures
        ids, logits = _logits_after(model, picture)
    want = reference.logits_after_image(ids, inputs, ROWS_AFTER_IMAGE)
    if not findings.faults and (error > EMBEDDING_TOLERANCE or relative_errors(logits, want).mean() > TOLERANCE):
        wanted, want_exact = wanted_tensors(files[0], checkpoint), want
        if checkpoint.decoder.sizes.layers > EXACT_LAYERS and not is_small(files[0], wanted):
            findings.notes.append(f"with exact values, the picture ran through only the first {EXACT_LAYERS} layers")
            wanted = first_layers(wanted, EXACT_LAYERS)
            want_exact = reference.logits_after_image(ids, inputs, ROWS_AFTER_IMAGE, EXACT_LAYERS)
        with (
            exact_copy(files[0], wanted, threads) as text,
            exact_copy(files[1], wanted_projector_tensors(files[1], checkpoint), threads) as projector,
            Session(text, mmproj=projector, threads=threads, device="CPU") as exact,
        ):
            off = _embedding_error(exact.embed_image(picture), want_embeddings) if error > EMBEDDING_TOLERANCE else 0
            if off > EMBEDDING_TOLERANCE:
                findings.add(f"the image embeddings are off by {off:.1%}, which quantizing does not explain")
            else:
                _, exact_logits = _logits_after(exact, picture)
                off = relative_errors(exact_logits, want_exact).mean()
                if off > TOLERANCE:
                    findings.add(f"the logits after an image are off by {off:.1%}, which quantizing does not explain")
    return figures | {"logits": figures_of(logits, want)}
