"""What goes beside a set. huggingface_hub reads the card's metadata, markdown-it its text, and sha256sum the sums."""

import itertools
import json
import shlex
import shutil

import pytest
import transformers
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import ggsmith
from ggsmith._publish.markdown import comparison_table
from tests.support.commands import find_tool, output_of
from tests.support.encoders import save_bare
from tests.support.in_process import in_process

HOSTILE = "<img src=x> [a](b) *c* _d_ `e` | www.example.com &lt;\n# f"
LICENSE = {"license": "other", "license_name": HOSTILE, "license_link": "https://example.com/a) <b>"}
SOURCE_CARD = LICENSE | {"base_model": "harbour/Keeper", "datasets": ["harbour/logs"], "language": ["no"]}
MARKDOWN = MarkdownIt("commonmark").enable("table")


def table_in(markdown):
    tokens, rows = MARKDOWN.parse(markdown), []
    for token, following in itertools.pairwise(tokens):
        rows += [[]] * (token.type == "tr_open")
        if token.type in ("th_open", "td_open"):
            rows[-1].append("".join(child.content for child in following.children))
    return rows


def first_command_in(markdown):
    return shlex.split(
        next(token.content for token in MARKDOWN.parse(markdown) if token.type == "fence").splitlines()[0]
    )


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("source") / "Keeper")
    (folder / "README.md").write_text(f"---\n{json.dumps(SOURCE_CARD)}\n---\n")
    (folder / "LICENSE").write_text("The terms.")
    (folder / "NOTICE").symlink_to(folder / "config.json")
    return folder


@pytest.fixture(scope="module")
def published(source, texts, tmp_path_factory):
    out = tmp_path_factory.mktemp("published") / "out"
    in_process("convert", source, "-o", out, "--type", "q4_k_m,q8_0", "--extras", "all", "--test-text", texts[1])
    return out


def test_the_folder_holds_the_set_and_nothing_else(published):
    assert sorted(path.name for path in published.iterdir()) == [
        *(f"Keeper-{name}.{ending}" for name in ("Q4_K_M", "Q8_0") for ending in ("gguf", "verify.json")),
        *("LICENSE", "Modelfile", "README.md", "SHA256SUMS", "quality.png"),
    ]
    assert not any(str(published.parent.parent).encode() in path.read_bytes() for path in published.iterdir())


def test_the_checksums_and_reports_are_those_of_the_files(source, published):
    checked = output_of(find_tool("sha256sum"), "--check", "--strict", "SHA256SUMS", cwd=published)
    assert checked == "Keeper-Q4_K_M.gguf: OK\nKeeper-Q8_0.gguf: OK\n"
    report = json.loads((published / "Keeper-Q8_0.verify.json").read_text())
    assert report == ggsmith.verify(source, published / "Keeper-Q8_0.gguf") and report["faults"] == []


def test_the_card_has_the_sources_metadata_and_its_text_stays_text(published):
    card = ModelCard.load(published / "README.md")
    assert card.data.to_dict() == SOURCE_CARD | {
        "license_name": " ".join(HOSTILE.split()),
        "base_model": ["harbour/Keeper"],
        "tags": ["gguf"],
    }
    parts = [child for token in MARKDOWN.parse(card.text) for child in token.children or ()]
    assert " ".join(HOSTILE.split()) in [part.content for part in parts if part.type == "text"]
    assert [part.attrs.get("href") or part.attrs["src"] for part in parts if part.attrs] == [
        *("https://huggingface.co/harbour/Keeper", "https://example.com/a%29%20%3Cb%3E", "quality.png")
    ]


def test_the_cards_table_is_that_of_compare_and_its_command_has_the_usual_type(source, published, texts):
    files, text = (
        [published / f"Keeper-{name}.gguf" for name in ("Q8_0", "Q4_K_M")],
        (published / "README.md").read_text(),
    )
    rows = table_in(text)
    assert rows == table_in(in_process("compare", source, *files, "-f", texts[1], "--markdown"))
    assert [row[:2] for row in rows[1:]] == [[file.name, f"{file.stat().st_size / 1e6:.1f}"] for file in files]
    assert rows[0][2] == "KL divergence" and 0 < float(rows[1][2]) < float(rows[2][2])
    assert first_command_in(text) == ["ggsmith", "run", "-m", "Keeper-Q4_K_M.gguf"]


def test_a_script_draws_the_cards_plot(source, published, texts, tmp_path):
    files = [published / f"Keeper-{name}.gguf" for name in ("Q8_0", "Q4_K_M")]
    ggsmith.compare(source, files, texts[1], plot=tmp_path / "mine.png")
    assert (tmp_path / "mine.png").read_bytes() == (published / "quality.png").read_bytes()


def test_a_rerankers_card_has_its_licence_and_a_command_that_runs(tmp_path, monkeypatch):
    folder = save_bare(tmp_path / "model", "bert", transformers.AutoModelForSequenceClassification, num_labels=1)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    monkeypatch.chdir(ggsmith.convert(folder, tmp_path / "out", type="f16", extras="card").parent)
    card = ModelCard.load("README.md")
    assert card.data.license == "mit" and "mean score error" in table_in(card.text)[0]
    assert json.loads(in_process(*first_command_in(card.text)[1:]))


def test_a_files_name_stays_in_its_cell():
    report = {"texts": 1, "files": [{"file": f"a/{HOSTILE}", "bytes": 0, "score_error": 0}]}
    assert table_in(comparison_table(report))[1] == [" ".join(HOSTILE.split()), "0.0", "0"]


def test_a_later_run_adds_what_is_missing_and_keeps_what_was_edited(source, published, tmp_path):
    def convert(**options):
        ggsmith.convert(source, out, type="q4_k_m,q8_0", extras=["checksums", "modelfile"], **options)

    out = shutil.copytree(published, tmp_path / "out")
    for name in ("SHA256SUMS", "Keeper-Q8_0.gguf"):
        (out / name).unlink()
    (out / "Modelfile").write_text("mine")
    with pytest.raises(ggsmith.Error, match="were kept: Modelfile"):
        convert()
    assert (out / "Modelfile").read_text() == "mine" and (out / "SHA256SUMS").exists()
    convert(force=True)
    assert all(path.read_bytes() == (out / path.name).read_bytes() for path in published.iterdir())


def test_the_sources_own_card_is_never_replaced(source):
    with pytest.raises(ggsmith.Error, match=r"README\.md is one of the inputs"):
        ggsmith.convert(source, source, extras="card", force=True)
    assert not list(source.glob("*.gguf"))
