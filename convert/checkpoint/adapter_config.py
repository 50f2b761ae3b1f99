"""What an adapter_config.json says about each module, by PEFT's rules."""

import math
import re

from .config import Config
from .source import expecting_layout

REMEDY_UNMERGEABLE = "Merge it with PEFT's merge_and_unload, and convert the result."
# Kinds of LoRA that are no sum of the base and two matrices' product.
_UNMERGEABLE = ("use_bdlora", "kasa_config")
_UNMERGEABLE_IN_PEFT_TOO = ("alora_invocation_tokens", "arrow_config", "layer_replication", "use_qalora")
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "lora_ga", "loftq")
_FIRST_WITH_OUTPUTS_IN_B = (0, 19, 1)  # earlier versions of PEFT took an expert's inputs for its outputs


def _ends_with(name: str, end: str) -> bool:
    return name == end or name.endswith(f".{end}")


class AdapterConfig(Config):
    def check(self) -> None:
        if self.get("peft_type") not in ("LORA", "TRAINABLE_TOKENS"):
            remedy = "Use a LORA adapter from PEFT, or merge this one with the tool that trained it and convert that."
            raise self.refusal("peft_type", remedy)
        if self.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
            raise self.refusal("task_type", "Use an adapter for CAUSAL_LM.")
        for name in _UNMERGEABLE:
            if self.get(name):
                raise self.refusal(name, REMEDY_UNMERGEABLE)
        for name in _UNMERGEABLE_IN_PEFT_TOO:
            if self.get(name):
                raise self.refusal(name, "That cannot be merged into the base. Use a plain LoRA adapter.")
        if str(self.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
            raise self.refusal("init_lora_weights", f"That changes the base too. {REMEDY_UNMERGEABLE}")

    def _setting(self, target: str, name: str, patterns: str) -> float:
        """PEFT's default for both the rank and alpha is 8."""
        own = self.section(patterns)
        with expecting_layout(self.path):
            key = next((key for key in own.fields if re.match(rf"(.*\.)?({key})$", target)), None)
        return self.real(name, 8) if key is None else own.real(key)

    def rank(self, target: str) -> float:
        return self._setting(target, "r", "rank_pattern")

    def scale(self, target: str) -> float:
        alpha, rank = self._setting(target, "lora_alpha", "alpha_pattern"), self.rank(target)
        return alpha / (math.sqrt(rank) if self.flag("use_rslora", False) else rank)

    def targets_parameter(self, name: str) -> bool:
        with expecting_layout(self.path):
            return any(_ends_with(name, target) for target in self.get("target_parameters", []))

    @property
    def has_transposed_experts(self) -> bool:
        """Only for square matrices, whose shape cannot tell."""
        version = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(self.get("peft_version")))
        return bool(version and tuple(map(int, version.groups())) < _FIRST_WITH_OUTPUTS_IN_B)

    def token_ids(self, module: str, count: int) -> list[int] | None:
        """Of the `count` rows that were trained in an embedding or an output matrix. None if it is not named."""
        name = "token_indices" if self.get("peft_type") == "TRAINABLE_TOKENS" else "trainable_token_indices"
        ids = self.get(name, "")
        if isinstance(ids, dict):
            ids = next((each for key, each in ids.items() if module.endswith(key)), None)
            if ids is None:
                return None
        if not isinstance(ids, list) or not count or len(ids) != count or any(type(i) is not int or i < 0 for i in ids):
            raise self.refusal(name, f"Set it to the ids of the {count} tokens that were trained.")
        return ids
