"""Reads an embedder or a reranker: its layers as a decoder's, and the rest from sentence-transformers' files."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from .._errors import Error
from .checkpoint.adapter import Adapter
from .checkpoint.config import Config, optional_config
from .checkpoint.rearrange import join_rows, row_range
from .checkpoint.sentence_modules import MODULES_FILE, Modules, Settings, read_modules
from .checkpoint.source import Folder
from .checkpoint.tensor import Tensor, Weights, computed
from .decoder import Decoder
from .encoders import ENCODERS
from .encoders.common.family import EncoderFamily
from .encoders.common.head import POOLING_TYPES, RANK_POOLING, Head
from .encoders.common.templates import Templates, flattened
from .encoders.qwen3 import RERANKER_INSTRUCTION, RERANKER_TEMPLATE
from .families import MODEL_TYPES
from .families.common.sizes import MAX_CONTEXT
from .families.common.weight import Source, Weight
from .gguf.writer import Metadata
from .tokens.vocabulary import Vocabulary

_CLASSIFIER_OUTPUT = "cls.output.weight"
# What a file without one of our keys means, to the engine.
_ASSUMED = {"ggsmith.normalizes": True, "ggsmith.pools_prompt": True, "ggsmith.uses_token_types": True}
# Ours, for what llama.cpp leaves to its caller.
_CALLERS_KEYS = (
    *("max_length", "normalizes", "score_has_sigmoid"),
    *("prompt_names", "prompts", "default_prompt_name", "template", "prompted_template"),
)


def _has_class(config: Config, ending: str) -> bool:
    classes = config.get("architectures")
    return isinstance(classes, list) and any(str(name).endswith(ending) for name in classes)


def _is_first_qwen3_reranker(config: Config, modules: Modules, name: str) -> bool:
    """Only its name tells that release from a generator."""
    names = f"{name} {config.get('_name_or_path')}".lower()
    return config.get("model_type") == "qwen3" and not modules.path and "qwen3-reranker" in names


def _has_family(config: Config) -> bool:
    model_type = str(config.get("model_type"))
    return model_type in ENCODERS and (model_type != "gemma3_text" or bool(config.get("use_bidirectional_attention")))


def modules_of(whole: Folder, base: Folder) -> Modules:
    """Warns of an embedder that can only be converted as a generator. The oldest layout has its config elsewhere."""
    config = optional_config(base, "config.json")
    if config.get("model_type") is None or _has_family(config):
        return read_modules(whole)
    if config.get("model_type") in MODEL_TYPES and base.has(MODULES_FILE):
        logging.getLogger("ggsmith").warning(
            f"{base.location}: {MODULES_FILE} is left out, since ggsmith has no such {config.get('model_type')!s:.60} "
            "embedder or reranker."
        )
    return Modules()


def is_encoder(config: Config, modules: Modules, name: str) -> bool:
    if config.get("model_type") != "qwen3":
        return _has_family(config)
    is_marked = modules.path or _has_class(config, "ForSequenceClassification")
    return bool(is_marked) or _is_first_qwen3_reranker(config, modules, name)


class Encoder(Decoder):
    """Call `take_vocabulary` before the metadata or the tensors are used."""

    family: EncoderFamily
    generates = False

    def __init__(
        self, config: Config, adapter: Adapter | None, modules: Modules, outer: Folder, inner: Folder, name: str
    ) -> None:
        """`outer` is the whole checkpoint, and `inner` the folder of its config."""
        super().__init__(config, adapter, {}, (), ENCODERS[config.get("model_type")])
        self._files, self.settings = outer, Settings(outer, inner)
        is_classifier = _has_class(config, "ForSequenceClassification")
        self._has_card_template = _is_first_qwen3_reranker(config, modules, name)
        if self._has_card_template and not is_classifier:
            modules.answers = Config(config.path, {})
        if modules.answers and not self.family.architecture == "qwen3":
            raise Error(f"{modules.path} scores by logits, which ggsmith does only with Qwen3. Use another reranker.")
        self.ranks = modules.ends_in_score or (not modules.poolings and (is_classifier or bool(modules.answers)))
        if modules.path and not (self.ranks or modules.poolings):
            raise Error(f"{modules.path} has no Pooling module, so the model gives no vector for a text. Add one.")
        self.head = Head(self.family, self.sizes, modules, self.settings, self.ranks)
        self.templates: Templates | None = None
        self.answer_ids: list[int] = []  # of yes, and perhaps of no
        self.wanted = [weight for weight in self.wanted if weight.target != "output.weight"] + self.head.weights
        used = [self.output_name] if modules.answers else []
        used += [source.name for weight in self.head.weights for source in weight.sources]
        heads = (f"{head}." for head in self.family.heads)
        self._unused += tuple(head for head in heads if not any(each.startswith(head) for each in used))
        self._add_keys(self.head.keys)
        self._describe_length()
        types = self.config.count("type_vocab_size", MAX_CONTEXT) if "type_vocab_size" in self.family.defaults else 0
        self.uses_token_types = types > 1 and self.settings.gives_token_types
        if types:
            self.metadata["tokenizer.ggml.token_type_count"] = types
        if self.ranks and types > 1 and not self.uses_token_types:
            self._add_keys({"ggsmith.uses_token_types": False})

    def _add_keys(self, keys: Mapping[str, Any]) -> None:
        self.metadata |= {f"{self.family.architecture}.{key}": value for key, value in keys.items()}

    def key(self, name: str) -> Any:
        return self.metadata.get(f"{self.family.architecture}.{name}")

    def _describe_length(self) -> None:
        context = self.key("context_length")
        wanted = min(self.settings.max_length(context), MAX_CONTEXT)
        self.max_length: int = wanted if self.family.can_outgrow_context(self.config) else min(wanted, context)
        self._add_keys({"context_length": max(context, self.max_length), "ggsmith.max_length": self.max_length})
        if self.max_length < wanted:
            self.warnings.append(
                f"{self.settings.transformer.path} allows {wanted} tokens, but the file has the model's positions "
                f"only up to {context}. Longer texts are cut there."
            )

    def _chosen_templates(self, vocabulary: Vocabulary) -> Templates | None:
        """Without modules.json, sentence-transformers applies any chat template that there is."""
        is_demanded = "message" in self.settings.transformer.section("modality_config").fields
        source, origin = vocabulary.templates.get("default"), self._files.location
        variables = vocabulary.template_variables | self.settings.template_options
        may_have = source and (is_demanded or not self.head.modules.path)
        templates = flattened(source, origin, self.ranks, variables) if source and may_have else None
        if is_demanded and not templates:
            raise self.settings.transformer.refusal(
                "modality_config", "That needs a chat template which places the texts. Give the tokenizer one."
            )
        if self._has_card_template and not templates:
            return Templates(RERANKER_TEMPLATE.replace("{prompt}", RERANKER_INSTRUCTION), RERANKER_TEMPLATE)
        return templates

    def _read_answers(self, answers: Config, vocabulary: Vocabulary) -> list[int]:
        if answers.fields:
            names = ["true_token_id", *(["false_token_id"] if answers.get("false_token_id") is not None else [])]
            return [answers.count(name, self.sizes.vocab - 1, lowest=0) for name in names]
        ids = [vocabulary.tokenizer.ids.get(word, self.sizes.vocab) for word in ("yes", "no")]
        if max(ids) >= self.sizes.vocab:
            raise Error(f"{vocabulary.tokenizer.path} lacks the tokens yes and no. Use the reranker's own tokenizer.")
        return ids

    def take_vocabulary(self, vocabulary: Vocabulary) -> None:
        unknown, prompt = self.head.unknown_to_llama_cpp, self.head.default_prompt
        if self.head.modules.answers:
            self.answer_ids = self._read_answers(self.head.modules.answers, vocabulary)
        self.templates = templates = self._chosen_templates(vocabulary)
        if templates:
            self._add_keys({"ggsmith.template": templates.plain, "ggsmith.prompted_template": templates.prompted})
        if templates and self.ranks:
            text = templates.prompted.replace("{prompt}", prompt) if prompt else templates.plain
            self.metadata["tokenizer.chat_template.rerank"] = text
        elif templates or prompt:
            unknown.append("the template" if templates else "the default prompt")
        if self.ranks and self.uses_token_types and not templates:
            unknown.append("the document's token type")
        if self.key("hidden_activation") == "silu":
            unknown.append("SiLU")
        location = self._files.location
        if self.head.is_refused_by_llama_cpp:
            self.warnings.append(
                f"{location}: llama.cpp has no such head in this family, so only ggsmith runs the file."
            )
        elif unknown:
            self.warnings.append(f"{location}: llama.cpp gives other results, since it ignores {'; '.join(unknown)}.")

    def meaning_of(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        prefix = f"{self.family.architecture}."
        assumed = _ASSUMED | {"ggsmith.score_has_sigmoid": self.head.has_two_labels}
        switches = {key: metadata.get(prefix + key, value) for key, value in assumed.items()}
        keys = super().meaning_of(metadata) | switches
        keys.setdefault("pooling_type", RANK_POOLING if self.ranks else POOLING_TYPES["mean"])
        if self.key("classifier.pooling_type"):
            keys.setdefault("classifier.pooling_type", POOLING_TYPES["mean"])
        else:
            keys.pop("classifier.pooling_type", None)
        keys.setdefault("hidden_activation", "gelu")
        for shown_by_tensors in ("classifier.output_labels", "classifier.activation"):
            keys.pop(shown_by_tensors, None)
        del keys["ggsmith.normalizes" if self.ranks else "ggsmith.score_has_sigmoid"]
        return keys

    def lacking_in(self, metadata: Mapping[str, Any]) -> Metadata:
        """The keys that another converter's file lacks, and without which it is still this model."""
        if f"{self.family.architecture}.ggsmith.max_length" in metadata:
            return {}
        return {key: value for key, value in self.metadata.items() if key.partition(".ggsmith.")[2] in _CALLERS_KEYS}

    @cached_property
    def dense_weights(self) -> Weights:
        return self.head.dense_weights(self._files)

    def tie(self, weights: Weights) -> None:
        if self.head.modules.answers:
            super().tie(weights)

    def _two_rows(self, table: Tensor, ids: list[int]) -> Tensor:
        """Zeros stand for the logit of no, where there is none."""
        zeros = computed(table.name, table.path, np.zeros((1, table.row_size)))
        return join_rows([*(row_range(table, id_, 1) for id_ in ids), zeros][:2])

    def tensors(self, weights: Weights) -> Weights:
        wanted = list(self.wanted)
        if self.answer_ids:
            table = Source(self.output_name, (self.sizes.vocab, self.sizes.width))
            wanted.append(Weight(_CLASSIFIER_OUTPUT, (table,), lambda found: found[0]))
        tensors = self.matched(wanted, self.family.joined(weights) | self.dense_weights)
        if self.ranks and self.head.has_two_labels:
            tensors[_CLASSIFIER_OUTPUT] = self._two_rows(tensors[_CLASSIFIER_OUTPUT], self.answer_ids or [0])
        return self._computed | tensors
