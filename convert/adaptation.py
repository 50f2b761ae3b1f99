"""Applies an adapter to a model's weights, with what that means for a resized vocabulary and for a tie."""

from collections.abc import Callable

from .._errors import Error
from .checkpoint.adapter import Adapter
from .checkpoint.rearrange import row_range
from .checkpoint.tensor import Weights
from .decoder import Decoder


class Adaptation:
    """It covers a part of the model, since a tower may come later, and from another checkpoint."""

    def __init__(self, adapter: Adapter, decoder: Decoder, covers: Callable[[str], bool]) -> None:
        self._adapter, self._decoder, self._covers = adapter, decoder, covers

    def _rename(self, name: str) -> str | None:
        usual_name = self._decoder.usual_name(name)
        return usual_name if self._covers(usual_name) and not self._decoder.ignores(name) else None

    def _covered(self, tensors: Weights) -> Weights:
        return {name: tensor for name, tensor in self._decoder.in_usual_form(tensors).items() if self._covers(name)}

    def _replace_tensors(self, weights: Weights) -> None:
        """PEFT trains the two sides of a tie apart, and saves both if it was told to keep them equal."""
        embedding, output = sides = self._decoder.embedding_name, self._decoder.output_name
        are_tied = embedding in weights and output in weights and self._decoder.is_tied
        are_tied = are_tied and weights[embedding].equals(weights[output])
        base_tensors, replacements = map(self._covered, (self._adapter.base_tensors, self._adapter.replacements))
        weights |= base_tensors
        if are_tied and (shared := base_tensors.get(embedding) or base_tensors.get(output)):
            weights |= dict.fromkeys(sides, shared)
        weights |= replacements

    def _replace_tokens(self, weights: Weights) -> None:
        by_name = {self._rename(f"{module}.weight"): tokens for module, tokens in self._adapter.tokens.items()}
        if self._decoder.is_tied and (shared := by_name.get(self._decoder.embedding_name)):
            by_name.setdefault(self._decoder.output_name, shared)
        for name, tokens in by_name.items():
            if name is None:
                continue
            if name not in weights:
                raise Error(f"{tokens.rows.origin} is for {name}, which the base lacks. Give its own with --base.")
            weights[name] = tokens.put_into(weights[name])

    def _fit_vocabulary(self, weights: Weights) -> None:
        """Resizing keeps the first rows, and draws the new ones at random."""
        rows = self._decoder.sizes.vocab
        for name in (self._decoder.embedding_name, self._decoder.output_name):
            if name in weights and self._adapter.vocab_size and weights[name].rows > rows:
                weights[name] = row_range(weights[name], 0, rows)

    def _refuse_lost_rows(self, weights: Weights) -> None:
        sides = [weights[name] for name in (self._decoder.embedding_name, self._decoder.output_name) if name in weights]
        tables = [weights[name] for name in self._decoder.family.token_tables if name in weights]
        if not sides:
            return
        short, long = min([*sides, *tables], key=lambda each: each.rows), max(sides, key=lambda each: each.rows)
        if short.rows < long.rows:
            raise Error(
                f"{self._adapter.config.path.parent} grows the vocabulary to {long.rows} tokens, but lacks the new "
                f"rows of {short.name}. Add that module to modules_to_save, and train the adapter again."
            )

    def applied_to(self, base: Weights) -> Weights:
        weights = dict(base)
        self._replace_tensors(weights)
        self._fit_vocabulary(weights)
        self._replace_tokens(weights)
        self._adapter.merge_into(weights, self._rename)
        self._refuse_lost_rows(weights)
        return weights
