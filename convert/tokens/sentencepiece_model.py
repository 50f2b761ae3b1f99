"""Reads tokenizer.model, the file of SentencePiece itself."""

from pathlib import Path
from typing import Any

from gguf import TokenType

from ..._errors import Error
from ..checkpoint.config import Config
from ..checkpoint.source import REMEDY_DAMAGED, checked_path
from .tokenizer import Added, Kind, Tokenizer

_REMEDY = "Use a model with SentencePiece BPE, byte fallback and no normalizing, as Llama 2 and Gemma have."


def load_model(path: Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(checked_path(path).read_bytes())
    except DecodeError:
        model = ModelProto()
    if not model.HasField("trainer_spec") or not all(isinstance(piece.piece, str) for piece in model.pieces):
        raise Error(f"{path} is truncated, or is not a SentencePiece model. {REMEDY_DAMAGED}")
    return model


def read_sentencepiece(path: Path, settings: Config) -> Tokenizer:
    model = load_model(path)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    for fault, is_present in {
        f"the model_type {trainer.ModelType.Name(trainer.model_type)}": trainer.model_type != trainer.BPE,
        "a model without byte_fallback": not trainer.byte_fallback,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        f"the normalizer {normalizer.name}": normalizer.precompiled_charsmap,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
        "a model without escape_whitespaces": not normalizer.escape_whitespaces,
    }.items():
        if is_present:
            raise Error(f"{path}: GGUF cannot express {fault}. {_REMEDY}")
    tokenizer = Tokenizer(path, Kind.SENTENCEPIECE_BPE, {piece.piece: id_ for id_, piece in enumerate(model.pieces)})
    tokenizer.adds_space = normalizer.add_dummy_prefix and settings.flag("add_prefix_space", True)
    if tokenizer.adds_space and not settings.flag("legacy", True):
        tokenizer.metaspace = "first"
    for id_, piece in enumerate(model.pieces):  # SentencePiece numbers its types as GGUF does
        tokenizer.scores[id_] = piece.score
        if piece.type in (TokenType.CONTROL, TokenType.UNKNOWN):
            tokenizer.added[id_] = Added(piece.piece, special=True, normalized=None)
        elif piece.type == TokenType.USER_DEFINED:
            wanted = piece.piece.replace("▁", " ") if tokenizer.metaspace else piece.piece
            tokenizer.added[id_] = Added(piece.piece, special=False, normalized=wanted)
        elif piece.type != TokenType.NORMAL:
            tokenizer.kinds[id_] = TokenType(piece.type)
    roles = {"bos": trainer.bos_id, "eos": trainer.eos_id, "unk": trainer.unk_id, "pad": trainer.pad_id}
    tokenizer.named = {role: id_ for role, id_ in roles.items() if 0 <= id_ < len(model.pieces)}
    return tokenizer
