"""Odd texts, small WordPiece and Unigram tokenizers, and files that hold only a vocabulary."""

import functools
import json
import random
from types import SimpleNamespace

from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from ggsmith._convert.checkpoint.config import Config
from ggsmith._convert.gguf.writer import entries_of, header_of
from ggsmith._convert.source_model import open_source
from ggsmith._convert.tokens.vocabulary import Vocabulary

from .checkpoints import PROSE, train_sentencepiece

FRAGMENTS = [
    *" \t\n\r\x0b\x85\xa0\u2003\u3000\u200b\u200c\u200d\ufeff\ufffd\0\x04\x7f\xad\u0600\u094d\u0958\u0301\u0323",
    *"0179²٣.,-'$#(，。aZsSſ\u212aéßİΣЖשक你あก한🙂/▁ǅʰ™©ｶﾞＡ\u1100\u1161",
    *["  ", "\r\n", "'s", "'RE", "'ll", "the", " the", " The", "ing", "12345", " 1000000", "aaa", "👩‍👩‍👧", "x" * 60],
    *["[CLS]", "[MASK]", "[mask]", " <mask> ", "<s>", "＜s＞", "<unk>", "IMGIMGABZ", "<sentinel:12>", " " * 20],
]


@functools.cache
def odd_texts(seed, count):
    generator = random.Random(seed)

    def fragment():
        if generator.random() < 0.9:
            return generator.choice(FRAGMENTS)
        return chr(generator.choice([generator.randrange(0x3400), generator.randrange(0xE000, 0x32000)]))

    return ["".join(fragment() for _ in range(generator.randrange(24))) for _ in range(count)]


def training_texts():
    return [PROSE, *(text.replace("\0", "") for text in odd_texts(0, 600))]


@functools.cache
def _wordpiece_json():
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    texts = [text.replace("▁", " ▁ ") for text in training_texts()]
    texts += [normalizers.BertNormalizer().normalize_str(text) for text in texts]
    trainer = trainers.WordPieceTrainer(vocab_size=2500, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_truncation(8)  # as sentence-transformers saves it
    tokenizer.enable_padding(length=8)
    return tokenizer.to_str()


def wordpiece_tokenizer(**options):
    tokenizer = Tokenizer.from_str(_wordpiece_json())
    tokenizer.normalizer = normalizers.BertNormalizer(**options)
    return tokenizer


@functools.cache
def unigram_model():
    """The bytes of a sentencepiece.bpe.model like XLM-RoBERTa's."""
    names = {"unk_piece": "<unk>", "bos_piece": "<s>", "eos_piece": "</s>", "control_symbols": []}
    options = {"model_type": "unigram", "byte_fallback": False, "normalization_rule_name": "nmt_nfkc"}
    options |= {"remove_extra_whitespaces": True, "split_digits": False, "character_coverage": 0.98}
    return train_sentencepiece(training_texts(), 700, hard_vocab_limit=False, num_threads=1, **names | options)


def unigram_tokenizer(byte_fallback=False):
    model = ModelProto.FromString(unigram_model())
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [*((text, 0.0) for text in specials), *((each.piece, each.score) for each in model.pieces[3:])]
    pieces += [("<mask>", 0.0), *((f"<0x{byte:02X}>", 0.0) for byte in range(256 * byte_fallback))]
    tokenizer = Tokenizer(models.Unigram(pieces, 3, byte_fallback))
    tokenizer.normalizer = normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens([*specials, "<mask>"])
    return tokenizer


def vocabulary_file(folder, tokenizer=None, rows=None, model_type="bert", **settings):
    """Converts the folder's tokenizer alone, after saving `tokenizer` there."""
    folder.mkdir(exist_ok=True)
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    decoder = SimpleNamespace(
        sizes=SimpleNamespace(vocab=rows or tokenizer.get_vocab_size() + 3),
        family=SimpleNamespace(model_type=model_type, has_gemma4_tokenizer=False),
        config=Config(folder / "config.json", {"eos_token_id": 2}),
        generates=True,
    )
    source = open_source(str(folder))
    metadata = Vocabulary(source, [source], decoder, sees_images=False).metadata
    (file := folder / "vocabulary.gguf").write_bytes(
        header_of(entries_of({"general.architecture": "bert"} | metadata), [])
    )
    return file


def assert_same_ids(model, judge, texts):
    judge.no_truncation()
    judge.no_padding()
    for text in texts:
        assert model.tokenize(text) == judge.encode(text).ids, ascii(text)
