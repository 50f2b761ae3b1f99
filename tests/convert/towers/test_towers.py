"""Each family, in our engine, against its source: the same ids, embeddings and logits."""

import re

import numpy as np
import pytest
from PIL import Image

import ggsmith
from tests.support.checkpoints import edit_weights
from tests.support.files import types_of
from tests.support.judges import logit_error
from tests.support.marks import slow
from tests.support.stock_server import stock_vision_model
from tests.support.vision import (
    F32_VISION_BOUND,
    KINDS,
    MARKER,
    Source,
    assert_sees_as_source,
    embedding_error,
    in_f32,
    picture,
    save_vision,
    stock_error,
)

ALL_KINDS = [*KINDS, "minicpm", slow("pixtral")]
# For Qwen2.5-VL, 112 is a window: these are below one, a multiple, and no multiple in one or both directions.
SIZES = [(56, 56), (224, 112), (97, 251), (333, 140), (150, 149), (611, 431), (20, 9)]


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_pictures_of_many_shapes(vision_model, kind, tmp_path):
    made = vision_model(kind)
    with ggsmith.Model(made.text, mmproj=made.mmproj) as model, in_f32(made.folder, tmp_path) as exact:
        for size in SIZES:
            assert_sees_as_source(model, made.source, f"Her log: {MARKER} reads", [picture(*size)], exact)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_two_pictures_in_one_prompt(vision_model, kind, tmp_path):
    made, pictures = vision_model(kind), [picture(140, 251), picture(200, 84, seed=1)]
    with ggsmith.Model(made.text, mmproj=made.mmproj) as model, in_f32(made.folder, tmp_path) as exact:
        assert_sees_as_source(model, made.source, f"{MARKER} and then {MARKER} the keeper", pictures, exact)
        assert_sees_as_source(model, made.source, f"Two: {MARKER}{MARKER}", pictures, exact)


def test_granites_embedding_multiplier_scales_a_pictures_tokens_too(tmp_path):
    text_config = {"model_type": "granite", "embedding_multiplier": 3.0}
    folder = save_vision(tmp_path / "model", "llava-siglip", text_config=text_config)
    text, pictures = f"Her log: {MARKER} reads", [picture(97, 51)]
    with in_f32(folder, tmp_path) as model:
        logits = model.eval(model.prompt(text, pictures))
    assert logit_error(logits, Source(folder).answer(text, pictures)[2]) < F32_VISION_BOUND


def ramps(width, height):
    """Smooth, so that any filter gives the same overview."""
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.dstack([x, y, x * y / 255]).round().astype(np.uint8))


# llama.cpp resizes in its own way, so only an overview needs that here. With CLIP it misplaces the class token, and for
# LLaVA 1.6 it leaves out the ends of rows. It stretches Qwen3-VL's table of positions in another way.
TABLE_SIZED = [picture(128, 128), picture(128, 128, seed=1)]
FOR_STOCK = {
    "llava-siglip": [picture(56, 56), picture(56, 56, seed=1)],
    "qwen2-vl": [picture(140, 252), picture(196, 84)],
    "qwen2.5-vl": [picture(140, 252), picture(336, 84)],
    "qwen3-vl": TABLE_SIZED,
    "qwen3.5": TABLE_SIZED,
    "mistral3": [picture(140, 252), picture(196, 84)],
    "pixtral": [picture(144, 256), picture(192, 80)],
    "smolvlm": [ramps(168, 168), ramps(168, 168).rotate(90)],
    "minicpm": [picture(448, 448), ramps(896, 896)],
}


@pytest.mark.parametrize("kind", FOR_STOCK)
def test_stock_llama_cpp_agrees(vision_model, kind):
    made, pictures = vision_model(kind), FOR_STOCK[kind]
    options = {"numbered": False} if kind == "minicpm" else {}  # llama.cpp writes no <image_id>
    with stock_vision_model(made.text, made.mmproj) as next_token:
        for text, given in ((f"Her log: {MARKER} reads", pictures[:1]), (f"{MARKER} and {MARKER} the", pictures)):
            got = next_token(text, given)
            right, wrong = (
                made.source.answer(text, each, **options)[2][-1] for each in (given, pictures[::-1][: len(given)])
            )
            errors = [stock_error(got, want) for want in (right, wrong)]
            assert errors[0] < 0.01 and errors[1] > 5 * errors[0]


@pytest.mark.parametrize("kind", ["llava-clip", "qwen2.5-vl", "smolvlm", "minicpm"])
def test_the_other_types(vision_model, kind, tmp_path):
    """Eight bits err by half a percent in each product, of which a token passes about ten."""
    made, image = vision_model(kind), picture(150, 97)
    want = made.source.answer(MARKER, [image])[1]
    for type_name, lowest, highest in (("f32", 0, F32_VISION_BOUND), ("q8_0", 1e-3, 0.05)):
        mmproj = ggsmith.convert(made.folder, tmp_path, mmproj=True, mmproj_type=type_name)
        assert type_name.upper() in types_of(mmproj).values()
        assert lowest < embedding_error(ggsmith.Model(made.text, mmproj=mmproj).embed_image(image), want) < highest


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_extreme_shapes_are_as_in_the_source_or_refused(vision_model, kind):
    made = vision_model(kind)
    model = ggsmith.Model(made.text, mmproj=made.mmproj)
    assert_sees_as_source(model, made.source, f"{MARKER} is", [picture(1, 1)])
    for strip in (picture(10_000, 3), picture(3, 10_000)):
        if kind.startswith("qwen") or kind == "llava-padded":  # Qwen refuses them too; padded, they are too large
            with pytest.raises(ggsmith.Error, match=f"{strip.width} x {strip.height} pixels is too long"):
                model.prompt(MARKER, [strip])
        elif kind in ("mistral3", "pixtral"):  # transformers shrinks them to no pixels, and fails
            shape = model.measure_image(*strip.size)
            assert min(shape["rows"], shape["columns"]) == 1 and np.isfinite(model.embed_image(strip)).all()
        else:
            assert_sees_as_source(model, made.source, f"{MARKER} is", [strip])


@pytest.mark.parametrize("kind", ["llava-1.6-clip", "qwen2-vl", "smolvlm", slow("mistral3")])
def test_token_counts_are_the_processors_at_random_sizes(vision_model, kind):
    made = vision_model(kind)
    model = ggsmith.Model(made.text, mmproj=made.mmproj)
    for width, height in np.random.default_rng(0).integers(3, 400, (150, 2)).tolist():
        ids = made.source.inputs(MARKER, [Image.new("RGB", (width, height))])["input_ids"]
        assert model.measure_image(width, height)["tokens"] == (ids == made.source.model.config.image_token_id).sum()


def test_activations_past_the_range_of_f16_stay_right(tmp_path):
    def enlarge(weights):
        for name in weights:
            if re.search(r"blocks\.1\.(mlp\.(gate|up)_proj|attn\.qkv)\.weight", name):
                weights[name][-32:] *= 2.0 ** (15 if "qkv" in name else 10)

    edit_weights(folder := save_vision(tmp_path / "model", "qwen2.5-vl"), enlarge)
    source, largest = Source(folder), []
    source.model.model.visual.blocks[1].register_forward_hook(lambda *call: largest.append(call[2].abs().max()))
    model = ggsmith.Model(ggsmith.convert(folder, tmp_path / "m.gguf", type="f16"), mmproj=tmp_path / "mmproj-m.gguf")
    assert_sees_as_source(model, source, f"{MARKER} is", [picture(150, 97)])
    assert largest[0] > 65504


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llava-siglip", {"vision_config": {"intermediate_size": 32}}),  # where llama.cpp swaps two matrices
        ("llava-siglip", {"vision_feature_layer": 2, "multimodal_projector_bias": False}),
        ("qwen2.5-vl", {"vision_config": {"fullatt_block_indexes": [0, 1, 2, 3]}}),
        ("qwen2.5-vl", {"vision_config": {"fullatt_block_indexes": []}}),
        slow("mistral3", {"vision_config": {"intermediate_size": 32}, "multimodal_projector_bias": True}),
        slow("mistral3", {"spatial_merge_size": 1, "vision_feature_layer": -2, "tie_word_embeddings": True}),
    ],
)
def test_other_configs_in_both_engines(kind, changes, tmp_path):
    source = Source(folder := save_vision(tmp_path / "model", kind, **changes))
    files = ggsmith.convert(folder, tmp_path / "m.gguf", type="f16"), tmp_path / "mmproj-m.gguf"
    prompt = f"{MARKER} is", FOR_STOCK[kind][:1]
    assert_sees_as_source(ggsmith.Model(files[0], mmproj=files[1]), source, *prompt, in_f32(folder, tmp_path))
    with stock_vision_model(*files) as next_token:
        assert stock_error(next_token(*prompt), source.answer(*prompt)[2][-1]) < 0.01


def test_a_sequence_goes_on_after_a_picture_at_the_right_position(vision_model):
    made, pictures = vision_model("qwen2-vl"), [picture(140, 251)]
    model, (ids, _, want) = (
        ggsmith.Model(made.text, mmproj=made.mmproj),
        made.source.answer(f"{MARKER} the log", pictures),
    )
    given = len(model.eval(model.prompt(MARKER, pictures)))
    assert logit_error(np.vstack([model.eval([id_]) for id_ in ids[given:]]), want[given:]) < 0.01
