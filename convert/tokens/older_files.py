"""Reads the files that came before tokenizer.json, and leave the steps to a tokenizer's class in transformers.

Each is put into the format of `tokenizers`, with the steps of its class.
"""

import base64
import logging
from pathlib import Path
from typing import Any

from ..._errors import Error
from ..checkpoint.config import Config
from ..checkpoint.source import REMEDY_DAMAGED, REMEDY_MISWRITTEN, expecting_layout, read_json, read_text
from .sentencepiece_model import load_model
from .splitters import as_steps
from .tokenizer import SPACE_MARK, Tokenizer, text_of
from .tokenizer_json import check_merge, read_content

_REMEDY = "Load the tokenizer with transformers and call save_pretrained."
_BERT_ROLES = {"unk": "[UNK]", "pad": "[PAD]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_ROBERTA_ROLES = {"unk": "<unk>", "pad": "<pad>", "cls": "<s>", "sep": "</s>", "mask": "<mask>"}


def _class_of(settings: Config, usual: str, known: tuple[str, ...]) -> str:
    kind = str(settings.get("tokenizer_class", usual))
    if kind.removesuffix("Fast").removesuffix("Tokenizer") not in known:
        raise settings.refusal("tokenizer_class", _REMEDY)
    return kind


def _read_wrapped(
    path: Path, content: dict[str, Any], ids: dict[str, int], settings: Config, usual: dict[str, str]
) -> Tokenizer:
    """For the classes that put a CLS and a SEP token around a text."""
    texts = {role: text_of(settings.get(f"{role}_token", text)) for role, text in usual.items()}
    if missing := [texts[role] for role in ("unk", "cls", "sep") if texts[role] not in ids]:
        raise Error(f"{path} has no token {missing[0]!r}. {REMEDY_DAMAGED}")
    kind = "BertProcessing" if usual == _BERT_ROLES else "RobertaProcessing"
    wrapping = {role: [texts[role], ids[texts[role]]] for role in ("cls", "sep")}
    processor = {"type": kind, **wrapping, "trim_offsets": True, "add_prefix_space": False}
    tokenizer = read_content(path, content | {"post_processor": processor})
    tokenizer.named |= {role: ids[text] for role, text in texts.items() if text in ids}
    return tokenizer


def _read_merges(path: Path, known: dict[str, Any]) -> list[str]:
    """A file that was cut short has no faulty line. It shows in tokens that two others spell, and no merge makes."""
    lines = [line.strip() for line in read_text(path).split("\n")]
    merges = {number: line for number, line in enumerate(lines, 1) if line and not line.startswith("#version")}
    for number, merge in merges.items():
        may_be_cut = number == len(lines)  # no line break follows it
        check_merge(f"{path}, line {number}", merge, known, REMEDY_DAMAGED if may_be_cut else REMEDY_MISWRITTEN)
    unmade = known.keys() - {merge.replace(" ", "", 1) for merge in merges.values()}
    missing = sum(any(text[:at] in known and text[at:] in known for at in range(1, len(text))) for text in unmade)
    if missing and not merges:
        raise Error(f"{path} is empty: line {len(lines)} should be a merge of two tokens. {REMEDY_DAMAGED}")
    if missing > len(known) // 100:
        logging.getLogger("ggsmith").warning(
            f"{path} ends at line {max(merges)}, and no merge makes {missing} of the tokens. It may be cut short."
        )
    return list(merges.values())


def read_vocab_and_merges(vocab: Path, merges: Path, settings: Config, model_type: str) -> Tokenizer:
    usual = "Qwen2" if model_type.startswith("qwen") else "Roberta" if model_type == "roberta" else "GPT2"
    kind = _class_of(settings, usual, ("GPT2", "Qwen2", "Roberta"))
    is_qwen = kind.startswith("Qwen2")
    if settings.flag("add_prefix_space", False):
        raise settings.refusal("add_prefix_space", "GGUF cannot express that. Use a model where it is false.")
    known = read_json(vocab)
    content = {
        "model": {"type": "BPE", "vocab": known, "merges": _read_merges(merges, known)},
        "normalizer": {"type": "NFC"} if is_qwen else None,
        "pre_tokenizer": as_steps("qwen2" if is_qwen else "gpt-2"),
    }
    with expecting_layout(vocab):
        if kind.startswith("Roberta"):
            return _read_wrapped(vocab, content, known, settings, _ROBERTA_ROLES)
        tokenizer = read_content(vocab, content)
    tokenizer.wrapping = None
    if (id_ := tokenizer.ids.get("<|endoftext|>")) is not None:
        tokenizer.named = dict.fromkeys(("eos", "unk") if is_qwen else ("bos", "eos", "unk"), id_)
    return tokenizer


def read_vocab_txt(path: Path, settings: Config) -> Tokenizer:
    """A token on each line. Of two equal lines the later one counts, as in transformers."""
    _class_of(settings, "Bert", ("Bert", "DistilBert", "Electra"))
    if not settings.flag("do_basic_tokenize", True):
        raise settings.refusal("do_basic_tokenize", _REMEDY)
    ids = {line.removesuffix("\r"): id_ for id_, line in enumerate(read_text(path).split("\n"))}
    ids.pop("", None)
    lowercases = settings.flag("do_lower_case", True)
    normalizer = {"type": "BertNormalizer", "clean_text": True, "lowercase": lowercases}
    normalizer["handle_chinese_chars"] = settings.flag("tokenize_chinese_chars", True)
    normalizer["strip_accents"] = settings.flag("strip_accents", lowercases)
    with expecting_layout(settings.path):
        model = {"type": "WordPiece", "vocab": ids, "unk_token": text_of(settings.get("unk_token", "[UNK]"))}
        model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        content = {"model": model, "normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}
        return _read_wrapped(path, content, ids, settings, _BERT_ROLES)


def read_xlm_roberta_model(path: Path, settings: Config) -> Tokenizer:
    """Despite its name it is Unigram. Four tokens take the place of its first three, and <mask> follows the last."""
    _class_of(settings, "XLMRoberta", ("XLMRoberta", "PreTrained"))
    model = load_model(path)
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        raise Error(f"{path} is not a Unigram model, as XLM-RoBERTa's is. {_REMEDY}")
    pieces = [(text, 0.0) for text in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [*((piece.piece, piece.score) for piece in model.pieces[3:]), ("<mask>", 0.0)]
    charsmap = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    scheme = "always" if settings.flag("add_prefix_space", True) else "never"
    steps = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme}]
    content = {
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": 3},
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap} if charsmap else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    }
    with expecting_layout(path):
        return _read_wrapped(
            path, content, {text: id_ for id_, (text, _) in enumerate(pieces)}, settings, _ROBERTA_ROLES
        )
