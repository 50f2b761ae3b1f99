"""A Modelfile, with which Ollama keeps a model's chat format, stop tokens, sampling defaults and projector."""

import logging
from pathlib import Path

from .._binding.handles import GENERATES
from .._errors import Error
from .._generate.chat import ChatTemplate
from .._generate.loaded_model import LoadedModel
from .chat_format import OPENINGS, Joint, Joints, NoFormatError, Probe, reasoning_tags, with_system_in_first_question
from .go_template import Case, Formats, go_template

# Ollama's names for these are those of gs_sampling. No file can give -2, which therefore means that it has none.
_SAMPLING = dict.fromkeys(("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n"), -2.0)
_SAMPLING |= {"top_k": -2, "repeat_last_n": -2}


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes."""
    return '"' not in text and text.replace("\n", "").isprintable()


def check_name(path: Path) -> None:
    """A list of checksums has the same limits."""
    if not path.name.isprintable() or '"' in path.name or "\\" in path.name:
        raise Error(f"--extras cannot name {path}, for its quote, backslash or control character. Choose another name.")


def _token_text(model: LoadedModel, token: int | None) -> str:
    return "" if token is None else model.detokenize([token])


def _template_of(model: LoadedModel) -> ChatTemplate:
    source = (model.handle.string("tokenizer.chat_template") or b"").decode(errors="replace")
    tokens = {"bos_token": model.handle.bos_token, "eos_token": model.handle.eos_token}
    try:
        return ChatTemplate(source, [], (), **{name: _token_text(model, token) for name, token in tokens.items()})
    except ValueError as fault:
        raise NoFormatError(str(fault)) from None


def _without_start(joints: Joints, start: str) -> Joints:
    return {
        joint: (text[0].removeprefix(start), *text[1:])
        if joint in OPENINGS and text and isinstance(text[0], str)
        else text
        for joint, text in joints.items()
    }


def _formats(model: LoadedModel, template: ChatTemplate, notes: list[str]) -> Formats:
    """Ollama adds the BOS that a model asks for, so the template must not write it too."""
    bos, formats = model.handle.bos_token, {}
    start = _token_text(model, bos) if model.tokenize("")[:1] == [bos] else ""
    for thinks in (None, True, False):
        arguments = {} if thinks is None else {"enable_thinking": thinks}
        plain = Probe(template, arguments, has_system=False).joints()
        try:
            with_system = Probe(template, arguments, has_system=True).joints()
        except NoFormatError as fault:
            with_system = with_system_in_first_question(plain)
            notes.append(f"a system message goes before the first question, since with one the chat template {fault}")
        formats[Case(False, thinks)] = _without_start(plain, start)
        formats[Case(True, thinks)] = _without_start(with_system, start)
    return formats


def _stops(model: LoadedModel, formats: Formats, notes: list[str]) -> list[str]:
    """A format with no token for the end of a reply has only the text that opens the next question."""
    stops = [_token_text(model, token) for token in sorted(model.ends)]
    after_reply = formats[Case(False, None)][Joint.BEFORE_LAST_QUESTION][:1] if formats else ()
    for text in after_reply:
        if isinstance(text, str) and text.strip() and not any(stop and stop in text for stop in stops):
            stops.append(text.rstrip())
    if not all(map(_can_be_quoted, stops)):
        notes.append("a stop token with a quote or a control character is left out, since a Modelfile cannot hold it")
    return list(dict.fromkeys(filter(_can_be_quoted, filter(str.strip, stops))))


def _chat_lines(model: LoadedModel, notes: list[str]) -> list[str]:
    formats: Formats = {}
    lines = []
    if model.has_chat_template:
        try:
            template = _template_of(model)
            formats = _formats(model, template, notes)
            lines.append(f'TEMPLATE """{go_template(formats, reasoning_tags(template))}"""')
        except NoFormatError as fault:
            notes.append(f"there is no TEMPLATE, so add one before you chat: the model's own {fault}")
    return lines + [f'PARAMETER stop "{stop}"' for stop in _stops(model, formats, notes)]


def modelfile(path: Path, projector: Path | None) -> str:
    """It goes in the folder of both files. What it cannot keep is in a comment, and in a warning."""
    notes: list[str] = []
    lines = [f'FROM "./{file.name}"' for file in (path, projector) if file]
    with LoadedModel(path) as model:
        if model.handle.purpose == GENERATES:
            lines += _chat_lines(model, notes)
            lines += [f"PARAMETER {name} {v}" for name, v in model.handle.sampling(_SAMPLING).items() if v != -2]
    notes = list(dict.fromkeys(note.encode("unicode_escape").decode() for note in notes))
    for note in notes:
        logging.getLogger("ggsmith").warning(f"{path.with_name('Modelfile')}: {note}.")
    return "\n".join([*(f"# Note: {note}." for note in notes), *lines, ""])
