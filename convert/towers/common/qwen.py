"""What Qwen's towers share: patches of two frames, RoPE by row and column, and a processor for any picture size."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...checkpoint.config import Config
from ...checkpoint.rearrange import Order, reshaped, take_rows
from ...checkpoint.tensor import Tensor
from ...families.common.weight import Change, Weight, parameter
from .family import without
from .processor import CLIP_COLOURS, MAX_PIXELS, check_shape, describe_colours, saved_processor, with_defaults
from .projector import Projector
from .tower import Tower, read_tower

MERGE, FRAMES = 2, 2  # llama.cpp has no other
PIXEL_KEYS = ("clip.vision.image_min_pixels", "clip.vision.image_max_pixels")
_FIXED = {"spatial_merge_size": MERGE, "temporal_patch_size": FRAMES, "in_channels": 3}
_ALIASES = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}


def read_qwen_tower(section: Config, defaults: Mapping[str, Any]) -> Tower:
    for name, value in _FIXED.items():
        if section.get(name, value) != value:
            raise section.refusal(name, f"GGUF cannot express that. Use a model where it is {value}.")
    if (rope := section.section("rope_parameters")).get("rope_theta", section.get("rope_theta", 1e4)) != 1e4:
        holder = rope if rope.get("rope_theta") else section
        raise holder.refusal("rope_theta", "GGUF cannot express that in a tower. Use a model where it is 10000.")
    fields = section.fields | {name: section.get(alias) for name, alias in _ALIASES.items() if section.get(alias)}
    tower = read_tower(Config(section.path, fields | {"layer_norm_eps": 1e-6, "image_size": 560}, _ALIASES), defaults)
    if tower.width // tower.heads % 4:
        raise tower.config.refusal("num_attention_heads", "Use a tower whose head size is a multiple of 4.")
    return replace(tower, side=20 * MERGE * tower.patch)  # which only sizes llama.cpp's first run


def without_image_size(keys: dict[str, Any]) -> dict[str, Any]:
    """Pictures have any size, so that key plays no part."""
    return without(keys, "clip.vision.image_size")


def _frame(index: int) -> Change:
    """One frame's kernel, out of [width, channel, frame, row, column]."""

    def change(kernel: Tensor) -> Tensor:
        width, channels, frames, rows, columns = kernel.shape
        of_frame = take_rows(kernel, Order.grid(width * channels, frames, rows).part(1, index))
        return reshaped(of_frame, (width, channels, rows, columns))

    return change


def patch_kernels(tower: Tower) -> list[Weight]:
    shape = (tower.width, 3, FRAMES, tower.patch, tower.patch)
    return [
        parameter("tower.patch_embed.proj.weight", "v.patch_embd.weight", shape, _frame(0)),
        parameter("tower.patch_embed.proj.weight", "v.patch_embd.weight.1", shape, _frame(1)),
    ]


def describe_processor(projector: Projector, tower: Tower, usual: Mapping[str, Any] | None = None) -> None:
    """`usual` are the family's settings, if they are not the processor class's. They serve when none were saved."""
    shape = {"patch_size": tower.patch, "merge_size": MERGE, "temporal_patch_size": FRAMES}
    saved = saved_processor(projector.source)
    settings = with_defaults(saved, {**CLIP_COLOURS, **shape, **(usual if usual and not saved.fields else {})})
    describe_colours(projector, settings)
    check_shape(settings, shape)
    size = settings.section("size")
    for end, edge, default in (("min", "shortest_edge", 56 * 56), ("max", "longest_edge", 28 * 28 * 1280)):
        pixels = settings.count(f"{end}_pixels", 2**62, size.get(edge, size.get(f"{end}_pixels", default)))
        projector.set("clip.vision", {f"image_{end}_pixels": min(pixels, MAX_PIXELS)})
