"""Joins a tokenizer's files and the settings around them: which tokens begin, end and wrap a text."""

from collections.abc import Callable
from pathlib import Path

from ..._errors import Error
from ..checkpoint.config import Config, optional_config
from ..checkpoint.source import REMEDY_MISWRITTEN, Folder, expecting_layout
from ..decoder import Decoder
from ..gguf.writer import Metadata
from . import gemma4
from .end_tokens import END_KEYS, listed_ids, named_ends, with_turn_ends
from .listing import check_ids, describe_tokens
from .normalizers import lowercase_first
from .older_files import read_vocab_and_merges, read_vocab_txt, read_xlm_roberta_model
from .ranked_bytes import read_tekken_json, read_tiktoken_model
from .sentencepiece_model import read_sentencepiece
from .templates import describe_replies, describe_templates, find_templates
from .tokenizer import FIRST_TEXT, SECOND_TEXT, Kind, Tokenizer, text_of
from .tokenizer_json import read_tokenizer_json

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' name: GGUF's
_ENCODER_ROLES = {"cls": "cls", "sep": "seperator", "mask": "mask"}  # which is how GGUF spells it


def _read_tokenizer(source: Folder, settings: Config, model_type: str) -> Tokenizer:
    readers: dict[str, Callable[[Path], Tokenizer]] = {
        "tokenizer.json": read_tokenizer_json,
        "tokenizer.model": lambda path: read_sentencepiece(path, settings),
        "vocab.json": lambda path: read_vocab_and_merges(path, source.require("merges.txt"), settings, model_type),
        "vocab.txt": lambda path: read_vocab_txt(path, settings),
        "sentencepiece.bpe.model": lambda path: read_xlm_roberta_model(path, settings),
        "tiktoken.model": lambda path: read_tiktoken_model(path, settings, source.find("tokenization_kimi.py")),
        "tekken.json": read_tekken_json,
    }
    for name, read in readers.items():
        if path := source.find(name):
            return read(path)
    raise Error(
        f"{source.location} has no {', '.join(list(readers)[:-1])} or {list(readers)[-1]}. "
        "Load the tokenizer with transformers and call save_pretrained."
    )


def _pair_keys(tokenizer: Tokenizer, rows: int) -> Metadata:
    """Between two texts llama.cpp puts the EOS, and with add_sep_token also the SEP."""
    if not tokenizer.pair:
        return {}
    ids, types = (list(each) for each in zip(*tokenizer.pair, strict=True))
    if sorted(id_ for id_ in ids if not 0 <= id_ < rows) != [SECOND_TEXT, FIRST_TEXT] or not {*types} <= {*range(256)}:
        raise Error(f"{tokenizer.path}: the post_processor's pair is not two texts among tokens. {REMEDY_MISWRITTEN}")
    return {
        "tokenizer.ggml.add_sep_token": ids.index(SECOND_TEXT) - ids.index(FIRST_TEXT) > 2,
        "tokenizer.ggsmith.pair_ids": ids,
        "tokenizer.ggsmith.pair_types": types,
    }


class Vocabulary:
    def __init__(
        self,
        source: Folder,
        template_sources: list[Folder],
        decoder: Decoder,
        sees_images: bool,
        lowercases: bool = False,
    ) -> None:
        """`lowercases` is sentence-transformers' do_lower_case, which comes before the tokenizer's own steps."""
        self._rows, self._sees_images = decoder.sizes.vocab, sees_images
        self._settings = optional_config(source, "tokenizer_config.json")
        older = optional_config(source, "special_tokens_map.json")
        all_settings = Config(self._settings.path, older.fields | self._settings.fields)
        self.tokenizer = tokenizer = _read_tokenizer(source, all_settings, decoder.family.model_type)
        if lowercases:
            lowercase_first(tokenizer)
        self._roles = ROLES | _ENCODER_ROLES if tokenizer.pair else ROLES
        self.templates = find_templates(template_sources, sees_images)
        with expecting_layout(tokenizer.path):
            self._taken_ids = set(tokenizer.ids.values())
        with expecting_layout(self._settings.path):
            for id_, token in self._settings.get("added_tokens_decoder", {}).items():
                if not self._is_stale(int(id_), token["content"]):
                    tokenizer.add(int(id_), token)
        self._named = tokenizer.named | self._read_roles(older) | self._read_roles(self._settings)
        if tokenizer.path.name != "tokenizer.json":
            self._complete_older_files(optional_config(source, "added_tokens.json"), older)
        if decoder.family.has_gemma4_tokenizer and gemma4.is_expressible(tokenizer):
            tokenizer.is_gemma4 = True
            gemma4.warn_of_forced_bos(tokenizer)
        with expecting_layout(tokenizer.path):
            self._texts = {id_: text for text, id_ in tokenizer.ids.items()}
            # As transformers gives them to a template.
            self.template_variables = {f"{role}_token": self._texts[id_] for role, id_ in self._named.items()}
            generation = optional_config(source, "generation_config.json") if decoder.generates else decoder.config
            self.metadata = self._describe(decoder.config, generation)

    def _is_stale(self, id_: int, text: str) -> bool:
        """The settings repeat tokenizer.json's added tokens, and may be left over from another vocabulary."""
        tokenizer = self.tokenizer
        if tokenizer.path.name != "tokenizer.json" or tokenizer.ids.get(text) == id_:
            return False
        if text in tokenizer.ids:
            return True
        is_used = any(text in template for template in self.templates.values())
        if is_used and id_ in self._taken_ids:
            raise Error(
                f"{self._settings.path}: the chat template writes {text!r}, whose id {id_} is another token's in "
                f"{tokenizer.path.name}. Give it the same text in both files."
            )
        return id_ in self._taken_ids

    def _read_roles(self, holder: Config) -> dict[str, int]:
        with expecting_layout(holder.path):
            texts = {role: text_of(holder.get(f"{role}_token")) for role in self._roles}
            return {role: self.tokenizer.ids[text] for role, text in texts.items() if text in self.tokenizer.ids}

    def _complete_older_files(self, added: Config, older: Config) -> None:
        """Before tokenizer.json, the settings alone said which tokens are special, and which wrap a text."""
        tokenizer, holders = self.tokenizer, (older, self._settings)
        with expecting_layout(self._settings.path):
            listed = [token for each in holders for token in each.get("additional_special_tokens", [])]
            listed += [each.get(f"{role}_token") for each in holders for role in self._roles]
            special = {text_of(token): token if isinstance(token, dict) else {} for token in listed}
        with expecting_layout(added.path):
            for text, id_ in added.fields.items():
                tokenizer.add(id_, {"content": text, "special": text in special})
        self._named |= self._read_roles(older) | self._read_roles(self._settings)
        for text, id_ in list(tokenizer.ids.items()):
            if text in special or id_ in self._named.values():
                flags = {name: special.get(text, {}).get(name) for name in ("lstrip", "rstrip", "single_word")}
                tokenizer.add(id_, {"content": text, "special": True, **flags})
        if tokenizer.wrapping is not None:
            return
        wanted = {
            "bos": self._settings.flag("add_bos_token", tokenizer.kind == Kind.SENTENCEPIECE_BPE),
            "eos": self._settings.flag("add_eos_token", False),
        }
        tokenizer.wrapping = {role: self._named[role] for role in wanted if wanted[role] and role in self._named}

    def _describe(self, config: Config, generation: Config) -> Metadata:
        tokenizer, rows, wrapping = self.tokenizer, self._rows, self.tokenizer.wrapping or {}
        ids = self._named | wrapping
        if tokenizer.pair:
            ids |= {"cls": wrapping["bos"], "sep": wrapping["eos"]}
        if tokenizer.unknown is not None:
            ids["unk"] = tokenizer.unknown
        named = named_ends(tokenizer, ids.get("eos"), config, generation, rows)
        ends = with_turn_ends(named, tokenizer, self.templates.get("default"), self.template_variables, rows)
        self.unnamed_ends = set(ends) - set(named)  # known only from the chat template
        if "bos" not in ids:  # llama.cpp would otherwise assume one
            ids["bos"] = (listed_ids(config, "bos_token_id", rows) or ends)[0]
        in_templates = {
            id_
            for id_, token in tokenizer.added.items()
            if id_ >= rows and any(token.text in t for t in self.templates.values())
        }
        # A picture's placeholders are replaced before the embedding, which often has no rows for them.
        spare = {
            id_
            for id_, token in tokenizer.added.items()
            if self._sees_images or (token.special and id_ not in in_templates)
        }
        check_ids(tokenizer, rows, {ids["bos"], *wrapping.values(), *ends}, spare)
        ids = {role: id_ for role, id_ in ids.items() if id_ < rows} | dict(zip(END_KEYS, ends, strict=False))
        from_file = {f"{role}_token": self._texts.get(ids[role]) for role in ("bos", "eos")}
        wanted = {f"{role}_token": "" for role in ROLES} | self.template_variables
        id_keys = {role: f"tokenizer.ggml.{self._roles.get(role, role)}_token_id" for role in ids}
        id_keys["second_bos"] = "tokenizer.ggsmith.second_bos_token_id"
        return {
            **describe_tokens(tokenizer, rows, {*ids.values(), *ends}),
            **{id_keys[role]: id_ for role, id_ in ids.items()},
            **_pair_keys(tokenizer, rows),
            "tokenizer.ggml.eos_token_ids": ends,
            "tokenizer.ggml.add_bos_token": "bos" in wrapping,
            "tokenizer.ggml.add_eos_token": "eos" in wrapping,
            **describe_replies(self._settings),
            **describe_templates(
                self.templates, {name: text for name, text in wanted.items() if text != from_file.get(name, "")}
            ),
        }
