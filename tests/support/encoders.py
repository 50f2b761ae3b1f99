"""Tiny random embedders and rerankers, saved by sentence-transformers itself, and their judges."""

import functools

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import ggsmith

from .checkpoints import END, PAD, PROSE, QWEN2_PATTERN, START, VOCAB, pieces_tokenizer, split_by, train_tokenizer
from .judges import F32_BOUND, logit_error
from .stock_server import stock_server

QUERY = "who counted storms?"
TEXTS = ["The keeper didn't count ships.", "Her log reads: naïve façade, 北极星 at 03:15", "a", PROSE]
PROMPTS = {"query": "Find storms: ", "title": "log: "}
RERANK_TEMPLATE = (
    "{% macro of(role) %}{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | join }}"
    "{% endmacro %}"
    "<|start|>Instruct: {{ of('system') or 'count' }}\nQuery: {{ of('query') }}\nDocument: {{ of('document') }}"
    "<|end|>\n<|turn|>judge:"
)

_WINDOWS = {"num_hidden_layers": 4}
CONFIGS = {
    "bert": {"pad_token_id": PAD},
    "roberta": {"type_vocab_size": 1, "pad_token_id": PAD},
    "xlm-roberta": {"type_vocab_size": 1, "pad_token_id": 3},
    "nomic_bert": {"pad_token_id": PAD},
    "modernbert": _WINDOWS | {"local_attention": 16, "cls_token_id": START, "sep_token_id": END, "pad_token_id": PAD},
    "gemma3_text": _WINDOWS
    | {"use_bidirectional_attention": True, "sliding_window": 16, "sliding_window_pattern": 2, "head_dim": 32}
    | {"num_key_value_heads": 2, "query_pre_attn_scalar": 24, "pad_token_id": PAD},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 32, "pad_token_id": PAD},
}
RERANKERS = ["bert", "roberta", "xlm-roberta", "nomic_bert", "modernbert", "qwen3"]
_SPECIAL = {"pad_token": "<|pad|>", "bos_token": "<|start|>", "eos_token": "<|end|>"}


def _wordpiece():
    text = normalizers.BertNormalizer().normalize_str(PROSE + QUERY)
    words = sorted({word for word, _ in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(text)})
    letters = sorted({*"".join(words), *"abcdefghijklmnopqrstuvwxyz"})
    pieces = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *letters, *(f"##{each}" for each in letters), *words[::2]]
    return transformers.BertTokenizer(vocab={piece: id_ for id_, piece in enumerate(dict.fromkeys(pieces))})


@functools.cache
def _tokenizer_json(model_type):
    ends = [("<|start|>", START), ("<|end|>", END)]
    if model_type == "gemma3_text":
        tokenizer = pieces_tokenizer(spaces="gemma")
    elif model_type == "qwen3":
        tokenizer = train_tokenizer((PROSE, "yes\nno\n" * 9), pre_tokenizer=split_by(QWEN2_PATTERN))
    else:
        tokenizer = train_tokenizer()
    if model_type.endswith("roberta"):
        tokenizer.post_processor = processors.RobertaProcessing(*reversed(ends), add_prefix_space=False)
    else:
        single = "$A <|end|>" if model_type == "qwen3" else "<|start|> $A <|end|>"
        tokenizer.post_processor = processors.TemplateProcessing(single, f"{single} $B <|end|>", ends)
    assert isinstance(tokenizer.model, models.BPE)
    return tokenizer.to_str()


def _tokenizer(model_type):
    if model_type.endswith("bert") and model_type != "modernbert":
        return _wordpiece()
    names = _SPECIAL | ({"cls_token": "<|start|>", "sep_token": "<|end|>"} if "bert" in model_type else {})
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_tokenizer_json(model_type)), **names
    )


def save_bare(folder, model_type, auto_class=transformers.AutoModel, chat_template=None, **config):
    """Without sentence-transformers' files. The weights are large and the norms uneven, so that every part counts."""
    torch.manual_seed(7)
    shape = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    shape |= {"num_hidden_layers": 2, "max_position_embeddings": 256, "bos_token_id": START, "eos_token_id": END}
    model = auto_class.from_config(
        transformers.AutoConfig.for_model(model_type, **shape | CONFIGS[model_type] | config)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
            else:
                parameter.normal_(std=0.15)
    model.save_pretrained(folder)
    tokenizer = _tokenizer(model_type)
    if chat_template == RERANK_TEMPLATE:  # Qwen3's reranker adds no end token, where its embedder does
        tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return folder


def _usual_modules(model_type):
    if model_type == "gemma3_text":
        return [Pooling(64), Dense(64, 96, False, None), Dense(96, 64, False, None), Normalize()]
    return [Pooling(64, {"qwen3": "lasttoken", "modernbert": "cls"}.get(model_type, "mean")), Normalize()]


def save_embedder(folder, model_type, modules=None, settings=None, **config):
    first = Transformer(str(save_bare(folder.with_name(f"{folder.name}-bare"), model_type, **config)))
    modules = [first, *(modules or _usual_modules(model_type))]
    model = SentenceTransformer(modules=modules, device="cpu", **{"prompts": dict(PROMPTS)} | (settings or {}))
    model.save(str(folder), create_model_card=False)
    return folder


def save_reranker(folder, model_type, settings=None, **config):
    bare = folder.with_name(f"{folder.name}-bare")
    if model_type == "qwen3":
        save_bare(bare, model_type, transformers.AutoModelForCausalLM, RERANK_TEMPLATE, **config)
    else:
        save_bare(bare, model_type, transformers.AutoModelForSequenceClassification, num_labels=1, **config)
    CrossEncoder(str(bare), device="cpu", **settings or {}).save(str(folder), create_model_card=False)
    return folder


def source_vectors(folder, texts=TEXTS, **options):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, **options)


def source_scores(folder, query=QUERY, documents=TEXTS, **options):
    return CrossEncoder(str(folder), device="cpu").predict([(query, each) for each in documents], **options)


def opened(folder, name=None):
    """In F32, from a file beside the folder."""
    return ggsmith.Model(ggsmith.convert(folder, folder.with_name(f"{name or folder.name}.gguf"), type="f32"))


def assert_vectors_match(folder, model, texts=TEXTS, **prompt):
    want = source_vectors(folder, texts, **prompt)
    assert logit_error(model.embed(texts, **prompt), want) < F32_BOUND
    return want


def assert_scores_match(folder, model, query=QUERY, documents=TEXTS, **prompt):
    want = source_scores(folder, query, documents, **prompt)
    assert logit_error(model.rerank(query, documents, **prompt)[None], want[None]) < F32_BOUND
    return want


def cosines(got, want):
    got, want = (each.astype(np.float64) for each in (got, want))
    return (got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)


def stock_vectors(file, texts=TEXTS):
    with stock_server("-m", file, "--embeddings", "-t", 1, "-c", 512) as call:
        return np.array([each["embedding"] for each in call("/v1/embeddings", {"input": texts})["data"]])


def stock_scores(file, query=QUERY, documents=TEXTS):
    with stock_server("-m", file, "--reranking", "-t", 1, "-c", 512) as call:
        ranked = call("/v1/rerank", {"query": query, "documents": documents})["results"]
    return np.array([each["relevance_score"] for each in sorted(ranked, key=lambda each: each["index"])])
