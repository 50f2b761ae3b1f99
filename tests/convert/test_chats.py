"""Conversations as the text to measure on. transformers renders and tokenizes them too."""

import json

import pytest
import transformers

import ggsmith
from ggsmith._convert import texts
from ggsmith._generate.loaded_model import LoadedModel
from tests.support.checkpoints import PROSE, TURN
from tests.support.files import metadata_of, weights_of
from tests.support.in_process import in_process

CHATS = [
    [
        {"role": "user", "content": f"{number} {PROSE[number:60]}"},
        {"role": "assistant", "content": PROSE[number:].strip()},
    ]
    for number in range(20)
]
LAYOUTS = {
    "messages": lambda chat: {"messages": [message | {"name": None} for message in chat]},
    "list": lambda chat: chat,
    "ShareGPT": lambda chat: {
        "conversations": [{"from": role, "value": m["content"]} for role, m in zip(("human", "gpt"), chat, strict=True)]
    },
    "TRL": lambda chat: {"prompt": chat[:1], "completion": chat[1:]},
}


def write_lines(path, rows, start="", end="\n"):
    path.write_bytes((start + "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)).encode())
    return path


@pytest.fixture(scope="module")
def model(tiny_as):
    with LoadedModel(tiny_as("f16")) as opened:
        yield opened


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


@pytest.fixture(scope="module")
def wanted(tokenizer):
    return [id_ for chat in CHATS for id_ in tokenizer.apply_chat_template(chat, return_dict=False)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_conversations_get_the_ids_that_training_gives_them(model, wanted, tmp_path, layout):
    path = write_lines(tmp_path / "chats.jsonl", map(LAYOUTS[layout], CHATS), "\ufeff", "\r\n\r\n")
    assert texts.first_chunks(model, path, len(wanted), 1) == [wanted]


def test_they_are_known_under_another_name(model, wanted, tmp_path):
    path = write_lines(tmp_path / "train.json", map(LAYOUTS["messages"], CHATS))
    assert texts.first_chunks(model, path, len(wanted), 1) == [wanted]


def test_chunks_of_a_long_file_start_with_conversations_from_all_over_it(model, tmp_path):
    chats = ([{"role": "user", "content": f"{number:05} {PROSE}"}] for number in range(6000))
    chunks = texts.spread_chunks(model, write_lines(tmp_path / "long.jsonl", chats), 32, 32, 4)
    assert [int(model.detokenize(chunk).partition("user: ")[2][:5]) for chunk in chunks] == [0, 1500, 3000, 4500]


@pytest.mark.parametrize("parse_special", [False, True])
def test_a_marker_in_plain_text_counts_only_on_request_and_never_in_a_message(model, tmp_path, parse_special):
    (plain := tmp_path / "plain.txt").write_text("a<|turn|>b " * 20)
    rows = write_lines(tmp_path / "rows.jsonl", [{"text": "a<|turn|>b "}] * 20)
    chats = write_lines(tmp_path / "chats.jsonl", [[{"role": "user", "content": "a<|turn|>b"}]] * 20)
    found = [TURN in texts.first_chunks(model, path, 32, 1, 1, parse_special)[0] for path in (plain, rows, chats)]
    assert found == [parse_special, parse_special, False]


def test_the_commands_measure_chats_as_they_do_the_rendered_text(tiny, tiny_as, tokenizer, tmp_path):
    chats = write_lines(tmp_path / "chats.jsonl", CHATS)
    rendered = "".join(tokenizer.apply_chat_template(chat, tokenize=False) for chat in CHATS)
    (text := tmp_path / "text.txt").write_text(rendered, newline="")
    in_process("imatrix", "-m", tiny_as("f16"), "-f", text, "--parse-special", "--chunks", 2, "-o", tmp_path / "i.gguf")
    in_process("convert", tiny, "--calibrate", text, "--parse-special", "--chunks", 2, "-o", tmp_path / "c.gguf")
    in_process(
        "quantize",
        tiny_as("bf16"),
        tmp_path / "q.gguf",
        "q4_k_m",
        "--calibrate",
        text,
        "--parse-special",
        "--chunks",
        2,
    )
    measured = ggsmith.imatrix(tiny_as("f16"), chats, tmp_path / "chats-i.gguf", chunks=2)
    calibrated = ggsmith.convert(tiny, tmp_path / "chats-c.gguf", calibrate=chats, chunks=2)
    for name, file in (("i", measured), ("c", calibrated), ("q", calibrated)):
        got, want = weights_of(file), weights_of(tmp_path / f"{name}.gguf")
        assert all((got[tensor] == want[tensor]).all() for tensor in want)
    assert metadata_of(calibrated)["quantize.imatrix.dataset"] == "chats.jsonl"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"messages": [', "not JSON"),
        (b'{"text": "\xff"}', "not JSON in UTF-8"),
        (b'{"instruction": "a"}', "has no messages"),
        (b'{"messages": [{"content": "a"}]}', "has no role"),
        (b'[{"role": "user", "content": 7}]', "content"),
    ],
)
def test_a_bad_line_is_refused_by_its_number(model, tmp_path, line, cause):
    path = write_lines(tmp_path / "chats.jsonl", CHATS[:2])
    path.write_bytes(path.read_bytes() + line)
    with pytest.raises(ggsmith.Error, match=f"chats.jsonl, line 3: .*{cause}"):
        texts.first_chunks(model, path, 512, 1024)
