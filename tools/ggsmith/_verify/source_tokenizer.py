"""The source's tokenizer, run by its own library. AutoTokenizer would rebuild some, and drop steps."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from .._convert.tokens.tokenizer import Kind, Tokenizer
from .._errors import Error


class SourceTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.knows_added_tokens = tokenizer.as_json is not None
        wrapping = {} if (tokenizer.as_json or {}).get("post_processor") else tokenizer.wrapping or {}
        self._before, self._after = ([wrapping[role]] if role in wrapping else [] for role in ("bos", "eos"))
        try:
            self._open_tokenizers(tokenizer) if self.knows_added_tokens else self._open_sentencepiece(tokenizer)
        except Exception as error:  # both libraries raise the base class
            raise Error(f"{tokenizer.path} is refused by its own library: {error}. Save the tokenizer again.") from None

    def _open_tokenizers(self, tokenizer: Tokenizer) -> None:
        import tokenizers

        added = [
            {"id": id_, "content": token.text, "special": token.special, "normalized": token.normalized is not None}
            | {"lstrip": token.lstrip, "rstrip": token.rstrip, "single_word": token.single_word}
            for id_, token in sorted(tokenizer.added.items())
        ]
        # With every id in the model, the library keeps them, where it would number added tokens anew across a gap.
        content: dict[str, Any] = (tokenizer.as_json or {}) | {
            "added_tokens": added,
            "padding": None,
            "truncation": None,
        }
        if tokenizer.kind != Kind.UNIGRAM and len(tokenizer.ids) <= max(tokenizer.ids.values()):
            content["model"] = content["model"] | {"vocab": tokenizer.ids}
        library = self._library = tokenizers.Tokenizer.from_str(json.dumps(content))
        self._encode: Callable[[str, bool], list[int]] = lambda text, wraps: (
            library.encode(text, add_special_tokens=wraps).ids
        )

    def _open_sentencepiece(self, tokenizer: Tokenizer) -> None:
        from sentencepiece import SentencePieceProcessor
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        model = ModelProto.FromString(tokenizer.path.read_bytes())
        model.normalizer_spec.add_dummy_prefix = tokenizer.adds_space  # the settings may turn it off
        processor = SentencePieceProcessor(model_proto=model.SerializeToString())
        self._encode = lambda text, _: processor.encode(text)

    def encode(self, text: str) -> list[int]:
        return [*self._before, *self._encode(text, True), *self._after]

    def encode_bare(self, text: str) -> list[int]:
        """Without the tokens around it."""
        return self._encode(text, False)

    def encode_cut(self, texts: Sequence[str], limit: int) -> tuple[list[int], list[int]]:
        """The ids and token types of one text or a pair, whose texts lose their ends until all fits."""
        if not self.knows_added_tokens or self._before or self._after:  # the library does not wrap, so no pair either
            (text,), room = texts, limit - len(self._before) - len(self._after)
            ids = [*self._before, *self.encode_bare(text)[:room], *self._after]
            return ids, [0] * len(ids)
        self._library.enable_truncation(limit)
        found = self._library.encode(texts[0], texts[1] if len(texts) > 1 else None)
        self._library.no_truncation()
        return found.ids, found.type_ids
