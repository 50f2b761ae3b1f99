"""A text is read a section at a time, and gives the tokens that `tokenizers` gives for all of it."""

import pytest

import ggsmith
from ggsmith._convert import texts
from ggsmith._generate.loaded_model import LoadedModel
from tests.support.checkpoints import PROSE
from tests.support.judges import source_ids

MIXED = PROSE.replace("\r", "") + "\n\n  def f(x):\n\treturn x  +  12345\n" + "漢字とかな。" * 30 + "\nit's é\n"


@pytest.mark.parametrize("model_type", ["qwen2", "mistral", "gemma3_text", "gpt2"])
def test_sections_change_no_token(family, tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(texts, "SECTION_CHARACTERS", 7)
    (text := tmp_path / "text.txt").write_text(MIXED * 3, "utf-8-sig", newline="\r\n")
    want = source_ids(family(model_type), MIXED * 3)
    with LoadedModel(ggsmith.convert(family(model_type), tmp_path, type="f16")) as model:
        assert texts.first_chunks(model, text, len(want), 1) == [want]


def test_only_the_chunks_that_are_used_are_tokenized(tiny_as, tmp_path, monkeypatch):
    (text := tmp_path / "text.txt").write_text("".join(f"{word} é漢 " * 100_000 for word in ("storm", "sea", "wind")))
    lengths, tokenize = [], LoadedModel.tokenize

    def counting(model, text, **options):
        lengths.append(len(text))
        return tokenize(model, text, **options)

    monkeypatch.setattr(LoadedModel, "tokenize", counting)
    with LoadedModel(tiny_as("f16")) as model:
        (first,) = texts.first_chunks(model, text, 64, 1024, 1)
        spread = [model.detokenize(chunk) for chunk in texts.spread_chunks(model, text, 64, 1024, 7)]
        assert "storm é漢 storm" in model.detokenize(first)
    assert len(spread) == 7 and "storm" in spread[0] and "sea" in spread[3] and "wind" in spread[6]
    assert sum(lengths) < text.stat().st_size / 20


@pytest.mark.parametrize(("content", "cause"), [(b"caf\xe9 " * 9, "not UTF-8"), ("ab".encode("utf-16-le"), "UTF-16")])
def test_another_encoding_is_refused(tiny_as, tmp_path, content, cause):
    (text := tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(ggsmith.Error, match=f"text.txt .*{cause}"):
        ggsmith.compare(tiny_as("f32"), [tiny_as("f16")], text)
