"""Tiny random checkpoints, saved by transformers itself, and ways to edit them."""

import copy
import io
import json

import safetensors.torch
import sentencepiece
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

PROSE = (
    "The lighthouse keeper didn't count ships; she'd counted 1,204 storms by 1987, and IT'S said she'll count more. "
    "Her log reads: «naïve façade», 北极星 at 03:15, ветер 40 км/ч 🌊.\n\n\tdef tide(t):  return 2**t  # metres\r\n"
)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n{{ m.role }}: {{ m.content | trim }}{{ eos_token }}\n{% endfor %}\n"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PAD, START, END, TURN = range(4)
VOCAB = 448

# As they stand in the tokenizer.json of Llama 3 and of Qwen2.
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_PATTERN = LLAMA3_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")


def split_by(*patterns):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*(pre_tokenizers.Split(Regex(each), "isolated") for each in patterns), to_bytes])


def train_tokenizer(texts=(PROSE,), size=400, pre_tokenizer=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials, alphabet = ["<|pad|>", "<|start|>", "<|end|>", "<|turn|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def train_sentencepiece(texts=(PROSE,), size=420, **options):
    """The bytes of a tokenizer.model like Llama 2's, with the special tokens of `train_tokenizer`."""
    names = {"unk_piece": "<|pad|>", "bos_piece": "<|start|>", "eos_piece": "<|end|>", "control_symbols": ["<|turn|>"]}
    like_llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    like_llama |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "split_digits": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=(model := io.BytesIO()),
        vocab_size=size,
        minloglevel=2,
        **names | like_llama | options,
    )
    return model.getvalue()


def pieces_tokenizer(model=None, spaces="normalizer"):
    """A tokenizer.model as tokenizer.json. `spaces` is a prepend_scheme, or names Llama 2's or Gemma's way."""
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model or train_sentencepiece())
    vocab = {pieces.id_to_piece(id_): id_ for id_ in range(len(pieces))}
    merges = [
        (text[:at], text[at:])
        for text in vocab
        for at in range(1, len(text))
        if text[:at] in vocab and text[at:] in vocab
    ]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token=pieces.id_to_piece(0), byte_fallback=True, fuse_unk=True))
    steps = {
        "normalizer": [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")],
        "gemma": [normalizers.Replace(" ", "▁")],
    }
    if spaces in steps:
        tokenizer.normalizer = normalizers.Sequence(steps[spaces])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=spaces, split=False)
    strip = [] if spaces in ("gemma", "never") else [decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    tokenizer.add_special_tokens(list(vocab)[:4])
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", START)])
    return tokenizer


def save_checkpoint(folder, tokenizer=None, dtype=torch.bfloat16, shard_size="1GB", model_type="llama", **config):
    """The weights are large and the norms uneven, or a wrong RoPE or a swapped norm would not move the logits."""
    torch.manual_seed(7)
    shape = {"vocab_size": VOCAB, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"max_position_embeddings": 1024} | (
        {} if model_type == "gpt2" else {"intermediate_size": 96, "num_key_value_heads": 2}
    )
    rest = {"initializer_range": 0.15, "bos_token_id": START, "eos_token_id": END, "pad_token_id": None}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **copy.deepcopy(shape | rest | config))
    )
    with torch.no_grad():
        for vector in (each for name, each in model.named_parameters() if each.ndim == 1 or name.endswith("proj_bias")):
            vector.add_(torch.randn_like(vector), alpha=0.2)
        for taps in (each for name, each in model.named_parameters() if name.endswith("ple.conv1d.weight")):
            taps.normal_(std=0.3)  # they start as zeros
        for scale in (buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")):
            scale.uniform_(0.5, 1.5)
        for biases in (
            each for name, each in model.named_buffers() if name.endswith(("correction_bias", "expert_bias"))
        ):
            biases.normal_(std=0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer or train_tokenizer()).save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|start|>", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edit_json(path, change=None, **fields):
    content = json.loads(path.read_bytes()) | fields
    if change:
        change(content)
    path.write_text(json.dumps(content))


def edit_weights(folder, change):
    """In the order of their names: the library's own differs from run to run, and seeded draws would with it."""
    weights = dict(sorted(safetensors.torch.load((folder / "model.safetensors").read_bytes()).items()))
    change(weights)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
