"""What sentence-transformers' files say of a model, in the layouts of its versions 0.3 to 6."""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ..._errors import Error
from .config import Config, optional_config
from .json_text import parse_json
from .source import Folder, checked_path, expecting_layout, read_json

MODULES_FILE = "modules.json"
# In the order in which the older layout joins their results.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_DENSE_ACTIVATIONS = ("Identity", "Tanh", "GELU", "SiLU", "Sigmoid")
_TRANSFORMER_CLASSES = ("Transformer", "BERT", "RoBERTa", "XLMRoBERTa")
_SETTINGS_FILES = ("sentence_bert_config.json", "sentence_roberta_config.json", "sentence_xlm-roberta_config.json")
_MOST_DENSE_LAYERS = 16
_LARGEST = 2**31 - 1


@dataclass(frozen=True)
class Dense:
    folder: str
    config: Config
    activation: str
    norm_folder: str | None  # of a LayerNorm module after it


@dataclass
class Modules:
    """The defaults are those of a checkpoint without such files."""

    path: Path | None = None  # of modules.json
    transformer_folder: str = ""
    poolings: list[str] = field(default_factory=list)  # none in a reranker with transformers' own head
    pools_prompt: bool = True
    dense: list[Dense] = field(default_factory=list)
    normalizes: bool = False
    answers: Config | None = None  # of a reranker that compares the logits of two tokens

    @property
    def ends_in_score(self) -> bool:
        """Whether its Dense modules are a reranker's head."""
        return bool(self.dense) and self.dense[-1].config.get("module_output_name") == "scores"


def _listed(path: Path) -> list[tuple[str, str]]:
    """Each module's class, and its folder."""
    with expecting_layout(path):
        content: Any = parse_json(checked_path(path).read_bytes(), path)
        listed = [(str(each["type"]), PurePosixPath(each["path"])) for each in content]
    for name, folder in listed:
        if folder.is_absolute() or ".." in folder.parts:
            raise Error(f"{path} names {folder}, which is outside the checkpoint. Move that in, and name it there.")
        if not name.startswith("sentence_transformers."):
            raise Error(
                f"{path} names the checkpoint's own code, {name:.100}, which is never run. "
                "Use a model with sentence-transformers' own modules."
            )
    return [(name.rpartition(".")[2], "".join(f"{part}/" for part in folder.parts)) for name, folder in listed]


def _config_in(source: Folder, folder: str) -> Config:
    path = source.require(f"{folder}config.json", f"{MODULES_FILE} lists that module. Download its folder too.")
    return Config(path, read_json(path))


def _require(config: Config, usual: dict[str, object]) -> None:
    for name, value in usual.items():
        if config.get(name, value) != value:
            raise config.refusal(name, "ggsmith cannot express that. Use a model without it.")


def _poolings(config: Config) -> list[str]:
    flagged = [mode for mode, flag in _POOLING_FLAGS.items() if config.flag(flag, False)]
    named = config.get("pooling_mode", flagged or "mean")
    modes = named if isinstance(named, list) else [named]
    if not 0 < len(modes) <= len(_POOLING_FLAGS) or any(mode not in list(_POOLING_FLAGS) for mode in modes):
        raise config.refusal("pooling_mode", f"Set it to one or more of: {', '.join(_POOLING_FLAGS)}.")
    return modes


def activation_name(config: Config, name: str, default: str, known: tuple[str, ...]) -> str:
    """From the name of a class of torch's, in lower case."""
    path = str(config.get(name, f"torch.nn.{default}"))
    if not path.startswith("torch.") or path.rpartition(".")[2] not in known:
        raise config.refusal(name, f"Use a model with one of torch's {', '.join(known)}.")
    return path.rpartition(".")[2].lower()


def _dense(source: Folder, folder: str, norm_folder: str | None, is_last: bool) -> Dense:
    config = _config_in(source, folder)
    _require(config, {"module_input_name": "sentence_embedding", "use_residual": False})
    if not (is_last and config.get("module_output_name") == "scores"):
        _require(config, {"module_output_name": "sentence_embedding"})
    activation = activation_name(config, "activation_function", "Tanh", _DENSE_ACTIVATIONS)
    return Dense(folder, config, activation, norm_folder)


def read_modules(source: Folder) -> Modules:
    if not (path := source.find(MODULES_FILE)):
        return Modules()
    listed = [(name, folder) for name, folder in _listed(path) if name != "Dropout"]
    modules = Modules(path)

    def takes(*names: str) -> str | None:
        """The folder of the next module, if it is of one of these classes."""
        return listed.pop(0)[1] if listed and listed[0][0] in names else None

    first = takes(*_TRANSFORMER_CLASSES)
    if (folder := takes("LogitScore")) is not None:
        modules.answers = _config_in(source, folder)
    elif (folder := takes("Pooling")) is not None:
        config = _config_in(source, folder)
        modules.poolings, modules.pools_prompt = _poolings(config), config.flag("include_prompt", True)
        while len(modules.dense) < _MOST_DENSE_LAYERS and (folder := takes("Dense")) is not None:
            norm_folder = takes("LayerNorm")
            modules.dense.append(_dense(source, folder, norm_folder, is_last=not listed and norm_folder is None))
        modules.normalizes = takes("Normalize") is not None
    if first is None or listed:
        raise Error(
            f"{path} has {f'a {listed[0][0]:.60}' if listed else 'no Transformer'} module, and ggsmith runs only a "
            "Transformer with Pooling, Dense and Normalize in that order, or a reranker. Use such a model."
        )
    modules.transformer_folder = first
    return modules


class Settings:
    """How texts are prepared. `outer` is the whole checkpoint, and `inner` the folder of its Transformer module."""

    def __init__(self, outer: Folder, inner: Folder) -> None:
        self.model = optional_config(outer, "config_sentence_transformers.json")
        self.tokenizer = optional_config(inner, "tokenizer_config.json")
        name = next(filter(inner.find, _SETTINGS_FILES), _SETTINGS_FILES[0])
        self.transformer = optional_config(inner, name)
        _require(self.transformer, dict.fromkeys(("query_length", "document_length", "query_expansion")))
        _require(self.transformer, {"config_args": {}, "config_kwargs": {}})
        _require(self.tokenizer, {"truncation_side": "right"})
        self.template_options = self.transformer.section("processing_kwargs").section("chat_template").fields
        self.prompts = {name: text or "" for name, text in self.model.section("prompts").fields.items()}
        with expecting_layout(self.model.path):
            for name, text in self.prompts.items():
                (name + text).encode()  # JSON can spell lone surrogates, which are not text
        self.default_prompt_name: str = self.model.get("default_prompt_name", "")
        if self.default_prompt_name not in ("", "query", "document", *self.prompts):
            raise self.model.refusal("default_prompt_name", "Set it to the name of one of its prompts, or to null.")

    def max_length(self, positions: int) -> int:
        """Only a length that the module itself gives may pass the model's positions."""
        holders = (
            (self.transformer.section("processing_kwargs").section("text"), "max_length"),
            (self.transformer.section("processor_kwargs"), "model_max_length"),
            (self.transformer.section("tokenizer_args"), "model_max_length"),
            (self.transformer, "max_seq_length"),
        )
        for config, name in holders:
            if config.get(name) is not None:
                return config.count(name, _LARGEST)
        return min(int(self.tokenizer.real("model_max_length", positions, float("inf"))) or 1, positions)

    @property
    def gives_token_types(self) -> bool:
        """Whether transformers' tokenizer tells the model which tokens are of a pair's second text."""
        if isinstance(names := self.tokenizer.get("model_input_names"), list):
            return "token_type_ids" in names
        return str(self.tokenizer.get("tokenizer_class", "Bert")).startswith(("Bert", "Electra", "Albert"))
