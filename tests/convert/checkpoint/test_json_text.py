"""A file that is not JSON is refused with its cause. Only lost bytes are a reason to download it again."""

import json

import pytest

import ggsmith
from ggsmith._convert.checkpoint.json_text import parse_json


@pytest.mark.parametrize(
    ("content", "cause", "download_helps"),
    [
        (b"", "is empty", True),
        (b"\xef\xbb\xbf \n", "is empty", True),
        (bytes(512), "only zero bytes", True),
        (b'{\n"a": 1,\n"b": "c', "cut short, at line 3", True),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull", False),
        (b"\n<!DOCTYPE html>\n<html>", "an HTML page", False),
        (b"Entry not found", "starts with 'Entry not found'", False),
        (b'{\n"a": 1, // why\n"b": 2}', "a comment at line 2", False),
        (b'# why\n{"a": 1}', "a comment at line 1", False),
        (b'{\n"a": 1,\n"b": 2,\n}', "trailing comma at line 3", False),
        (b'{"a": [\n1,\n\n]}', "trailing comma at line 2", False),
        (b'{\n"a": 1\n"b": 2}', "comma or a closing bracket is missing before line 3", False),
        (b"{\n'a': 1}", "quotation mark at line 2", False),
        (b'{\n"a": True}', "Python constant at line 2", False),
        (b'{\n<<<<<<< HEAD\n"a": 1}', "merge conflict's marker at line 2", False),
        (b'{"a": 1}\n}', "follows its last bracket, at line 2", False),
        (b'{\n"a": "C:\\models"}', "lone backslash at line 2", False),
        (b'{"a": "b\nc"}', "raw line break or tab at line 1", False),
        (b'{\n"a": "caf\xe9"}', "line 2 is not UTF-8", False),
        (b"{\na: 1}", "'a: 1}' at line 2", False),
    ],
)
def test_the_cause_is_named(checkpoint, tmp_path, content, cause, download_helps):
    (checkpoint / "generation_config.json").write_bytes(content)
    with pytest.raises(ggsmith.Error, match=r"generation_config\.json") as caught:
        ggsmith.convert(checkpoint, tmp_path)
    assert cause in str(caught.value)
    assert ("again" in str(caught.value)) == download_helps


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_a_text_cut_at_any_byte_is_called_cut_short(ensure_ascii):
    content = {"é🌊\n": [True, False, None, -1.5e-07, {}], "b": {"c": '\\"'}}
    whole = json.dumps(content, indent=1, ensure_ascii=ensure_ascii).encode()
    for length in range(1, len(whole)):
        with pytest.raises(ggsmith.Error, match="cut short"):
            parse_json(whole[:length], "a.json")
