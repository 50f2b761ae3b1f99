"""Pictures as users have them, markers, projectors that do not fit, and a real model on real photographs."""

import shutil
import struct
import zlib
from importlib.resources import files

import numpy as np
import pytest
import transformers
from PIL import ExifTags, Image, ImageOps

import ggsmith
from ggsmith._generate.images import read_image
from tests.support.checkpoints import edit_json
from tests.support.commands import GGSMITH, assert_refused, output_of, run
from tests.support.files import rewrite
from tests.support.vision import MARKER, picture, save_vision

PHOTOS = files("skimage") / "data"


@pytest.fixture(scope="module")
def model(vision_model):
    return ggsmith.Model(vision_model("qwen2-vl").text, mmproj=vision_model("qwen2-vl").mmproj)


def test_every_way_to_save_a_picture_gives_the_upright_rgb_one(model, tmp_path):
    colours = picture(84, 56).quantize(200)
    rgb, grey = colours.convert("RGB"), colours.convert("L")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    holed, on_white = rgb.convert("RGBA"), rgb.copy()
    holed.paste((9, 9, 9, 0), (0, 0, 30, 30))
    on_white.paste("white", (0, 0, 30, 30))
    saved = {
        "turned.png": (rgb.rotate(90, expand=True), {"exif": exif}, rgb),
        "alpha.png": (holed, {}, on_white),
        "palette.gif": (colours, {}, rgb),
        "cmyk.tiff": (rgb.convert("CMYK"), {}, rgb),
        "deep.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}, grey.convert("RGB")),
        "lossless.webp": (rgb, {"lossless": True}, rgb),
        "misnamed.jpg": (rgb, {"format": "PNG"}, rgb),
    }
    for name, (image, options, meant) in saved.items():
        image.save(tmp_path / name, **options)
        assert np.array_equal(model.embed_image(tmp_path / name), model.embed_image(meant)), name


@pytest.mark.parametrize("orientation", range(10))
def test_a_large_picture_is_turned_as_pillow_turns_it(orientation, tmp_path):
    """It is more than one strip."""
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    picture(130, 90).resize((1300, 900)).save(path := tmp_path / "a.jpg", exif=exif)
    with Image.open(path) as stored:
        assert np.array_equal(read_image(path), ImageOps.exif_transpose(stored))


def test_a_pillow_without_avif_says_what_is_no_image(model, monkeypatch, tmp_path):
    Image.init()
    monkeypatch.delitem(Image.OPEN, "AVIF")
    (path := tmp_path / "a.png").write_text("<html>404</html>")
    with pytest.raises(ggsmith.Error, match=r"is not an image.*TIFF, PPM\.$"):
        model.embed_image(path)


def test_one_image_stands_for_a_list_of_one(model, tmp_path):
    (image := picture(84, 56)).save(path := tmp_path / "a.png")
    want = model.generate(model.prompt(MARKER, [image]), max_tokens=4, sampling=ggsmith.Sampling(temperature=0))
    for given in (str(path), path, image, iter([path])):
        assert (
            model.generate(model.prompt(MARKER, given), max_tokens=4, sampling=ggsmith.Sampling(temperature=0)) == want
        )


def png_header(width, height):
    """With no pixels, so that any attempt to decode it would give another message."""
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"<html>404</html>", "is not an image"),
        (b"", "is not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not an image"),
        (png_header(11_600, 8_700), "11600 x 8700 pixels; the limit is 67,108,864"),
        (png_header(10**5, 10**5), "the limit is 67,108,864"),
        (png_header(50, 50), "is damaged"),
        (None, "No such file"),
    ],
    ids=["page", "empty", "postscript", "100-megapixels", "bomb", "cut-short", "absent"],
)
def test_what_is_no_usable_image_is_refused_before_the_model_is_opened(content, words, tmp_path):
    if content is not None:
        (tmp_path / "a.png").write_bytes(content)
    assert_refused(run(*GGSMITH, "run", "-m", "absent", "--image", tmp_path / "a.png", "-p", "a"), "a.png", words)


def test_markers_place_the_pictures(model):
    a, b = picture(56, 56), picture(112, 56)
    ids = model.prompt(f"one {MARKER} two {MARKER}", [a, b]).ids
    assert ids.count(-1) == 4 + 8
    assert model.prompt("one [img-0] two [img-1]", [a, b]).ids == ids
    assert model.prompt("one [img-11] two [img-10]", [b, a]).ids == ids
    for text, count in (("none", 0), (MARKER, 1), (MARKER * 3, 3), ("[img-1]", 1)):
        with pytest.raises(ggsmith.Error, match=f"has {count} image markers, but the number of images is 2"):
            model.prompt(text, [a, b])


def test_in_a_chat_a_marker_in_the_text_stays_text(model):
    text = {"type": "text", "text": f"{MARKER}<|vision_start|><|image_pad|><|vision_end|>"}
    ids = model.chat_prompt([{"role": "user", "content": [{"type": "image", "image": picture(56, 56)}, text]}]).ids
    assert ids.count(-1) == 4 and text["text"] in model.detokenize(id_ for id_ in ids if id_ >= 0)
    assert ids.count(*model.tokenize("<|vision_start|>")) == 1


def test_run_takes_several_pictures_and_finds_the_projector(vision_model, model, tmp_path):
    made, paths = vision_model("qwen2-vl"), [tmp_path / "a.png", tmp_path / "b.png"]
    for seed, path in enumerate(paths):
        picture(84, 56, seed).save(path)
    parts = [*({"type": "image", "image": path} for path in paths), {"type": "text", "text": "the log"}]
    greedy = {"max_tokens": 9, "sampling": ggsmith.Sampling(temperature=0)}
    want = model.generate(model.chat_prompt([{"role": "user", "content": parts}]), **greedy) + "\n"
    command = [*GGSMITH, "run", "-n", 9, "--temp", 0, "-p", "the log", "--image", *paths]
    assert output_of(*command, "-m", made.text, encoding=None, errors=None).decode() == want
    alone = shutil.copy(made.text, tmp_path)
    assert_refused(run(*command, "-m", alone), "mmproj-m.gguf", "--mmproj")
    assert output_of(*command, "-m", alone, "--mmproj", made.mmproj, encoding=None, errors=None).decode() == want
    assert_refused(run(*command, "-m", made.text, "--no-mmproj"), "--no-mmproj")
    assert_refused(run(*command, "-m", made.text, "-p", MARKER), "1 image markers", "images is 2")
    assert_refused(run(*command, "-m", made.text, "-c", 16), "context holds 16")


def test_another_models_projector_is_refused(vision_model, tiny_as, tmp_path):
    made = vision_model("smolvlm")
    twin = ggsmith.convert(save_vision(tmp_path / "twin", "smolvlm", seed=8), tmp_path, mmproj=True)
    nameless = rewrite(vision_model("qwen2-vl").mmproj, tmp_path / "nameless.gguf", {"general.ggsmith.pair": None})
    for text, mmproj, words in (
        (made.text, vision_model("minicpm").mmproj, "width 256.* takes 64"),
        (made.text, twin, r"belongs to the model idefics3-\w{8}, but .* is idefics3-\w{8}"),
        (made.text, nameless, "qwen2vl_merger does not suit"),
        (tiny_as("f16"), made.mmproj, "idefics3 does not suit the tokens"),
        (made.text, made.text, "is not a projector"),
        (made.mmproj, None, "projector"),
    ):
        with pytest.raises(ggsmith.Error, match=words):
            ggsmith.Model(text, mmproj=mmproj)


@pytest.mark.slow
def test_smolvlm_gets_its_processors_tiles_and_markers(smolvlm, tmp_path):
    model = ggsmith.Model(ggsmith.convert(smolvlm, tmp_path / "m.gguf", type="f16"), mmproj=tmp_path / "mmproj-m.gguf")
    processor, photo = transformers.AutoProcessor.from_pretrained(smolvlm), Image.open(PHOTOS / "chelsea.png")
    messages = [{"role": "user", "content": [{"type": "image", "image": photo}, {"type": "text", "text": "Who?"}]}]
    (ids,) = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True
    ).input_ids
    assert model.chat_prompt(messages).ids == [-1 if id_ == processor.image_token_id else id_ for id_ in ids]
    assert ids.count(processor.image_token_id) == 13 * 64


@pytest.mark.slow
def test_smolvlm_passes_verify_and_describes_photographs(smolvlm, tmp_path):
    """Without tiles, each of which takes seconds."""
    folder = shutil.copytree(smolvlm, tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 512})
    report = ggsmith.verify(folder, text := ggsmith.convert(folder, tmp_path, type="f16"))
    assert report["faults"] == [] and report["images"]["embedding_error"] < 5e-3
    assert report["images"]["logits"]["largest_relative_error"] < 0.01
    for name, word in (("chelsea.png", "cat"), ("coffee.png", "coffee")):
        flags = ["-m", text, "--image", PHOTOS / name, "-p", "What is in this picture?", "-n", 16, "--temp", 0]
        assert word in output_of(*GGSMITH, "run", *flags).lower()


def test_a_prompt_serves_another_model_only_if_that_gives_it_as_many_tokens(vision_model):
    made = [vision_model(kind) for kind in ("smolvlm", "smolvlm", "qwen2-vl")]
    maker, twin, other = (ggsmith.Model(each.text, mmproj=each.mmproj) for each in made)
    prompt = maker.prompt("a <__media__> b", [picture(90, 60)])
    want = maker.eval(prompt)
    maker.close()
    assert (twin.eval(prompt) == want).all()
    with pytest.raises(ggsmith.Error, match="made by another model"):
        other.eval(prompt)
