"""Compares chat templates by what transformers renders from them."""

import json
import os
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from .._convert.tokens.vocabulary import Vocabulary
from .._generate.replies.response_templates import RESPONSE_TEMPLATE_KEY
from .findings import Findings
from .probes import CONVERSATIONS

_KEY = "tokenizer.chat_template"
_USED = ("default", "tool_use")  # without one of these, conversations are rendered in another way


def _with_json_text(message: Mapping[str, Any]) -> dict[str, Any]:
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, **({"content": None, "tool_calls": calls} if calls else {})}


def _rendered(template: str, conversation: str, given: Mapping[str, Any]) -> str:
    """Some templates, such as DeepSeek's, take a call only as OpenAI writes it."""
    messages, variables = CONVERSATIONS[conversation]
    texts = []
    for form in (messages, list(map(_with_json_text, messages))):
        try:
            texts.append(str(render_jinja_template([form], chat_template=template, **variables, **given)[0][0]))
        except Exception as error:  # a template may refuse a conversation, and then the file's must too
            texts.append(f"<{type(error).__name__}>")
    return "\n".join(dict.fromkeys(texts))


def _tokens_in(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Those that llama.cpp gives a template."""
    listed = metadata.get("tokenizer.ggml.tokens")
    texts = dict(enumerate(listed)) if isinstance(listed, list) else {}
    ids = {f"{role}_token": metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
    return {name: texts[id_] for name, id_ in ids.items() if isinstance(id_, int) and id_ in texts}


def check_templates(metadata: Mapping[str, Any], vocabulary: Vocabulary, findings: Findings) -> int:
    """Gives the number of templates."""
    tokens = _tokens_in(metadata)
    clock = {"strftime_now": datetime.now().strftime}  # both sides get the same moment
    if _KEY in metadata and "default" not in vocabulary.templates:
        findings.notes.append("the file has a chat template, and the source has none to compare it with")
    if metadata.get(RESPONSE_TEMPLATE_KEY) not in (None, vocabulary.metadata.get(RESPONSE_TEMPLATE_KEY)):
        findings.add(f"the key {RESPONSE_TEMPLATE_KEY} is not the source's response_template")
    for name, source in vocabulary.templates.items():
        key = _KEY if name == "default" else f"{_KEY}.{re.sub('[^A-Za-z0-9]', '_', name)}"
        template = metadata.get(key)
        if not isinstance(template, str):
            findings.add(f"the key {key} is absent, and the source has that chat template", name in _USED)
            continue
        for conversation in CONVERSATIONS:
            got, want = (
                _rendered(template, conversation, tokens | clock),
                _rendered(source, conversation, vocabulary.template_variables | clock),
            )
            if got != want:
                at = max(len(os.path.commonprefix([got, want])) - 10, 0)  # noqa: RUF071 - these are no paths
                findings.add(
                    f"the key {key} renders {conversation} with {got[at:][:60]!r}, "
                    f"and the source with {want[at:][:60]!r}"
                )
                break
        else:
            if template not in (source, vocabulary.metadata[key]):
                findings.notes.append(f"the key {key} has another text than the source's, but renders the same")
    return len(vocabulary.templates)
