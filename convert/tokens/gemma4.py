"""GGUF's gemma4 tokenizer model: SentencePiece's characters and bytes, which llama.cpp merges by rank, not by score."""

import logging

from .tokenizer import Kind, Tokenizer


def is_expressible(tokenizer: Tokenizer) -> bool:
    """In this model llama.cpp puts no space before a text, and merges line breaks with nothing else."""
    if tokenizer.kind != Kind.SENTENCEPIECE_BPE or tokenizer.adds_space or not tokenizer.merges:
        return False
    return not any("\n" in merge and merge.strip("\n") != " " for merge in tokenizer.merges)


def warn_of_forced_bos(tokenizer: Tokenizer) -> None:
    if "bos" not in (tokenizer.wrapping or {}):
        logging.getLogger("ggsmith").warning(
            f"{tokenizer.path}: its post_processor adds no BOS token. With this tokenizer llama.cpp adds one whatever "
            "add_bos_token says. ggsmith follows the source."
        )
