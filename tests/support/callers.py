"""Models that reason and call tools: real templates around a tiny model, and one whose replies are built into it."""

import importlib.metadata
import itertools
import json

import torch
from tokenizers import AddedToken

from .checkpoints import END, edit_json, edit_weights, save_checkpoint, train_tokenizer

TIDE = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "Gives the time of high tide.",
        "parameters": {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]},
    },
}
QUESTION = {"role": "user", "content": "When is high tide in Brest?"}
FIRST_REASONING, SECOND_REASONING = "I need the tide table.", "The tool said noon."
ARGUMENTS, ANSWER = {"port": "Brest"}, "High tide is at noon."

# Each has a token to itself. A reply is one of these chains, the second once a tool's result is in the prompt.
_OPENING = "<|im_start|>assistant\n"
_CALL = ('\n{"name": "tide", ', '"arguments": {"port": "Br', 'est"}}\n')
_CHAINS = (
    (_OPENING, "<think>", f"\n{FIRST_REASONING}\n", "</think>", "\n\n", "<tool_call>", *_CALL, "</tool_call>"),
    (_OPENING, "<think>", f"\n{SECOND_REASONING}\n", "</think>", "\n\n", "High tide ", "is at noon."),
)
_RESULT = "<tool_response>"


def real_template(name):
    """TRL ships the chat templates of the models that it trains."""
    path = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return path.read_text(encoding="utf-8")


def _build_in(weights, chains, result):
    """A token's embedding is a dimension of its own, from which the head reads its successors. Between two of those,
    one attention head decides: it finds the tag of a result, and marks the residual with that."""
    tokens = list(dict.fromkeys([result, *itertools.chain(*chains)]))
    one, seen, slowest_pair = 62, 63, 7
    for name, weight in weights.items():
        weight.fill_("norm" in name)
    embeddings, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embeddings[:, one] = 1
    embeddings[tokens, range(len(tokens))] = 1
    query, key, value, output = (weights[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkvo")
    query[slowest_pair, one], key[slowest_pair, 0], value[0, 0], output[seen, 0] = 2, 2, 1, 1 / 5.66
    for chain in chains:
        for token, successor in itertools.pairwise([*chain, END]):
            head[successor, tokens.index(token)] = 20
    first, second = map(set, chains)
    head[sorted(second - first), seen], head[sorted(second - first), one] = 10, -5
    head[END, one] = 5  # where no chain goes on


def save_caller(folder, model_type="llama"):
    """It has Qwen3's template. It reasons and calls `tide`; given a result, it reasons again and answers."""
    tokenizer = train_tokenizer()
    tokenizer.add_special_tokens(["<|im_start|>"])
    texts = [text for text in dict.fromkeys([_RESULT, *itertools.chain(*_CHAINS)]) if text != _OPENING]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ["assistant\n", "</tool_response>", *texts]])
    ids = {text: tokenizer.encode(text, add_special_tokens=False).ids[-1] for text in (_OPENING, *texts)}
    shape = {"num_hidden_layers": 1, "head_dim": 16, "max_position_embeddings": 4096, "rope_theta": 1e9}
    save_checkpoint(folder, tokenizer, torch.float32, model_type=model_type, tie_word_embeddings=False, **shape)
    edit_weights(
        folder, lambda weights: _build_in(weights, [[ids[t] for t in chain] for chain in _CHAINS], ids[_RESULT])
    )
    edit_json(folder / "tokenizer_config.json", chat_template=real_template("qwen3").replace("<|im_end|>", "<|end|>"))
    return folder


def result_for(message, text="12:00"):
    """The message that answers a reply's first call."""
    return {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": text}


def calls_in(message):
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
