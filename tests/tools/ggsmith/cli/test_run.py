"""The chat in a terminal, and grammars on the command line."""

import json
import os
import pty
import re
import signal
import subprocess

import ggsmith
from tests.support.commands import GGSMITH, assert_refused, output_of, restore_ctrl_c, run
from tests.support.vision import picture

GREEDY = ggsmith.Sampling(temperature=0)


def replies(model, turns, limit):
    """As whole prompts, with no cache."""
    messages, texts = [], []
    for turn in turns:
        messages.append(turn if isinstance(turn, dict) else {"role": "user", "content": turn})
        if messages[-1]["role"] == "user":
            texts.append(model.generate(model.chat_prompt(messages), max_tokens=limit, sampling=GREEDY))
            messages.append({"role": "assistant", "content": texts[-1].removeprefix(" ")})
    return "".join(f"{text}\n" for text in texts)


def test_a_chat_remembers_until_it_is_cleared(smol_as):
    model = ggsmith.Model(smol_as("q8_0"))
    want = replies(model, ["My name is\nAda.", "What is my name?"], 12)
    assert not want.endswith(replies(model, ["What is my name?"], 12))
    want += replies(model, [{"role": "system", "content": "Be brief."}, "What is my name?"], 12)
    typed = (
        "\ufeffMy name is\\\r\nAda.\r\n\nWhat is my name?\n/clear\n/system Be brief.\nWhat is my name?\n/exit\nMore\n"
    )
    assert output_of(*GGSMITH, "run", "-m", smol_as("q8_0"), "-n", 12, "--temp", 0, input=typed) == want


def test_a_chat_takes_pictures(vision_model, tmp_path):
    files = vision_model("qwen2-vl")
    picture(84, 56).save(path := tmp_path / "a b.png")
    turn = {"role": "user", "content": [{"type": "image", "image": path}, {"type": "text", "text": "It"}]}
    want = replies(ggsmith.Model(files.text, mmproj=files.mmproj), [turn, turn], 5)
    flags = ["-m", files.text, "-n", 5, "--temp", 0, "--image", path]
    assert (
        output_of(
            *GGSMITH, "run", *flags, input=f"It\n/image {path}\nIt\n".encode(), encoding=None, errors=None
        ).decode()
        == want
    )
    assert_refused(run(*GGSMITH, "run", *flags, input="/image missing.png\n"), "missing.png")


def test_in_a_terminal_errors_and_ctrl_c_do_not_end_the_chat(tiny_as):
    keyboard, terminal = pty.openpty()
    command = [*GGSMITH, "run", "-m", tiny_as("f16"), "-c", "500000", "--grammar", "start: /[ab]{400000}/"]
    streams = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **streams, preexec_fn=restore_ctrl_c) as process:
        os.write(keyboard, b"/image missing.png\nHello\n/exit\n")
        assert re.fullmatch(b"[ab]{5}", process.stdout.read(5))
        process.send_signal(signal.SIGINT)
        _, log = process.communicate(timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 0 and b"error: missing.png" in log and b"Traceback" not in log


def test_run_follows_a_schema_or_a_grammar_from_a_text_or_a_file(tiny_as, tmp_path):
    command = [*GGSMITH, "run", "-m", tiny_as("f16"), "-p", "It"]
    schema = json.dumps({"type": "array", "items": {"const": "é"}, "minItems": 2, "maxItems": 2})
    (tmp_path / "schema.json").write_text(schema, "utf-8-sig")
    (tmp_path / "rules.gbnf").write_text(
        '# digits\nroot ::= "n" digits\ndigits ::= [0-9]{3}\n', "utf-8-sig", newline="\r\n"
    )
    for given in (schema, tmp_path / "schema.json"):
        assert json.loads(output_of(*command, "--json-schema", given)) == ["é", "é"]
    assert re.fullmatch(r"n\d{3}\n", output_of(*command, "--grammar", tmp_path / "rules.gbnf"))
    assert "before the grammar was complete" in run(*command, "--json-schema", schema, "-n", 1).stderr
    assert_refused(run(*command, "--json-schema", "missing.json"), "missing.json", "not a JSON schema")
    assert_refused(run(*command, "--json-schema", '{"type": "string",}'), "--json-schema", "a trailing comma")
    assert_refused(run(*command, "--grammar", "root ::= missing"), "cannot be compiled")
