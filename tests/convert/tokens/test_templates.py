"""Which chat templates convert, judged by transformers."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import ggsmith
from tests.support.checkpoints import edit_json

HELLO = [{"role": "user", "content": "<é>"}]


def convert(folder):
    return ggsmith.convert(folder, folder.parent, type="f16", force=True)


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        ("a\n{% for m in messages %}\n{{ m.content }\n{% endfor %}", "line 3: unexpected '}'"),
        ("{% for m in messages %}\n{{ m.content }}", "line 2: Unexpected end of template"),
        ("\n{{ messages | no_such }}", "line 2: No filter named 'no_such'"),
        ("{% break %}", "'break' outside loop"),
        ("{{ " + "(" * 500 + "1" + ")" * 500 + " }}", "nested too deeply"),
    ],
    ids=range(5),
)
def test_a_template_that_transformers_cannot_compile_is_refused_with_its_line(checkpoint, template, fault):
    with pytest.raises(Exception):  # noqa: B017 - of four types
        render_jinja_template([HELLO], chat_template=template)
    (checkpoint / "chat_template.jinja").write_text(template)
    with pytest.raises(ggsmith.Error, match=rf"chat_template\.jinja: the chat template .*{fault}"):
        convert(checkpoint)


@pytest.mark.parametrize(("template", "fault"), [("", "is empty"), (" \n", "is empty"), ("{{", "is broken at line 1")])
@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "tokenizer_config.json", "additional_chat_templates/rag.jinja"]
)
def test_an_empty_or_broken_template_is_refused_in_every_place(checkpoint, name, template, fault):
    (checkpoint / name).parent.mkdir(exist_ok=True)
    if name.endswith(".json"):
        edit_json(checkpoint / name, chat_template=template)
    else:
        (checkpoint / name).write_text(template)
    with pytest.raises(ggsmith.Error, match=f"{name}: the chat template .*{fault}"):
        convert(checkpoint)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% continue %}{% endfor %}",
        "{% if tools %}{{ tools | no_such }}{% endif %}{{ messages[0].content }}",
        "{{ messages | tojson(true, 1) }}{{ messages[0] | tojson(separators=(',', ':'), sort_keys=true) }}",
        "{% if messages | length > 1 %}{{ raise_exception('one message') }}{% endif %}{{ messages[0].content }}",
        "{% set n = namespace(text=dict(a=messages[0].content).a) %}{{ n.text }}",
    ],
    ids=range(5),
)
def test_a_template_that_transformers_renders_converts_and_renders_the_same(checkpoint, template):
    (checkpoint / "chat_template.jinja").write_text(template)
    model = ggsmith.Model(convert(checkpoint))
    assert model.detokenize(model.chat_prompt(HELLO)) == render_jinja_template([HELLO], chat_template=template)[0][0]
