"""From LoadModel's options to a model in service."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from ..._binding import library
from ..._binding.handles import GENERATES, ModelHandle
from ..._binding.header import HEADER
from ..._errors import Error, whole
from ..._generate.loaded_model import LoadedModel
from ..desk import Desk
from ..errors import ApiError
from ..planning import Planner
from ..settings import OPENAI_SAMPLING
from .protocol import Message

# Each would change the answers. The engine takes them from the file alone.
_MODEL_CHANGES = ("RopeFreqBase", "RopeFreqScale", "RopeScaling", "Overrides")
_YARN_CHANGES = ("YarnExtFactor", "YarnAttnFactor", "YarnBetaFast", "YarnBetaSlow")
_SYNONYMS = {
    "n_parallel": "parallel",
    "devices": "device",
    "speculative_type": "spec_type",
    "draft_max": "spec_n_max",
    "draft_min": "spec_n_min",
}
_OWN_OPTIONS = {"parallel", "queue", "send_timeout", "device", "truncate", "spec_type", "spec_n_max", "spec_n_min"}
_ADDED_BY_LOCALAI = {"gpu", "use_jinja", "jinja", "cache_reuse"}  # they ask for what always happens here


@dataclass(frozen=True, kw_only=True)
class Choices:
    """Those of a model's `options`, which are written as name:value."""

    slots: int
    queue: int
    send_seconds: int
    device: str | None
    truncates: bool
    spec_type: str | None
    longest_draft: int | None
    shortest_draft: int


def _choices_of(options: Message) -> Choices:
    given = {"parallel": slots} if (slots := os.environ.get("LLAMACPP_PARALLEL")) else {}
    for option in options.Options:
        name, _, value = option.partition(":")
        given[_SYNONYMS.get(name, name)] = value.strip()
    if given.get("pooling") == "none":
        raise Error("the option pooling:none is not supported. Leave the pooling to the back end.")
    for name in sorted(given.keys() - _OWN_OPTIONS - _ADDED_BY_LOCALAI):
        logging.getLogger("ggsmith").warning(f"ignored the option {name!a:.40}.")

    def number(name: str, default: int, lowest: int, highest: int = 2**31 - 1) -> int:
        try:
            return whole(f"the option {name}", int(given.get(name, default)), lowest, highest)
        except ValueError:
            raise Error(f"the option {name} is {given[name]!r:.40}. Give a number, as in {name}:{default}.") from None

    if given.get("truncate", "") not in ("", "true", "false"):
        raise Error(f"the option truncate is {given['truncate']!r:.40}. Give true or false.")
    return Choices(
        slots=number("parallel", 4, 1, HEADER.constant("GS_MAX_SEQUENCES")),
        queue=number("queue", 32, 0),
        send_seconds=number("send_timeout", 30, 1),
        device=given.get("device"),
        truncates=given.get("truncate", "false") != "false",
        spec_type=given.get("spec_type"),
        longest_draft=number("spec_n_max", 8, 0) if "spec_n_max" in given else None,
        shortest_draft=number("spec_n_min", 0, 0),
    )


def _adapters_of(options: Message, folder: Path) -> list[tuple[Path, float]]:
    """A scale that is left out arrives as 0, but one in the list was written."""
    names, scales = list(options.LoraAdapters), list(options.LoraScales)
    if len(scales) > len(names):
        raise Error(f"there are {len(scales)} lora_scales for {len(names)} lora_adapters. Give one for each.")
    listed = list(zip(names, scales + [1.0] * (len(names) - len(scales)), strict=True))
    single = [(options.LoraAdapter, options.LoraScale or 1.0)] if options.LoraAdapter else []
    return [(folder / name, scale) for name, scale in single + listed]


def _context_of(path: Path, wanted: int) -> int | None:
    """LocalAI sends its own default where the user chose none, which is more than most embedders can take."""
    if wanted <= 0:
        return None
    handle = ModelHandle(path)
    limit = wanted if handle.purpose == GENERATES else handle.length_limit
    handle.close()
    return min(wanted, limit)


def open_model(options: Message) -> tuple[LoadedModel, Choices]:
    """It maps the files, and takes no other memory yet."""
    for name in (*_MODEL_CHANGES, *_YARN_CHANGES):
        if getattr(options, name) and (name, getattr(options, name)) != ("RopeFreqScale", 1):
            raise Error(f"{name} is not supported. Leave it out, and set the file's keys with `ggsmith edit`.")
    if not (options.ModelFile or options.Model):
        raise Error("no model is named. Give a GGUF file as ModelFile.")
    names = (options.ModelFile, options.Model, options.ModelPath, options.MMProj, options.DraftModel)
    if "\0" in "".join([*names, options.LoraAdapter, *options.LoraAdapters, *options.Options]):
        raise Error("a file's name or an option has a zero byte. Leave it out.")
    choices = _choices_of(options)
    path = Path(options.ModelFile) if options.ModelFile else Path(options.ModelPath, options.Model)
    # LocalAI asks for all layers on a GPU whether there is one or not.
    layers = None if options.NGPULayers < 0 or not library.info()["devices"] else options.NGPULayers
    folder = Path(options.ModelPath or path.parent)
    model = LoadedModel(
        path,
        mmproj=folder / options.MMProj if options.MMProj else None,
        lora=_adapters_of(options, path.parent),
        context=_context_of(path, options.ContextSize),
        threads=options.Threads if options.Threads > 0 else None,
        cache_type_k=options.CacheTypeKey or "f16",
        cache_type_v=options.CacheTypeValue or "f16",
        gpu_layers=layers,
        device=choices.device,
        spec_type=choices.spec_type,
        draft_model=folder / options.DraftModel if options.DraftModel else None,
        longest_draft=choices.longest_draft,
        shortest_draft=choices.shortest_draft,
    )
    return model, choices


class Served:
    """The model that LoadModel brought."""

    def __init__(self, model: LoadedModel, choices: Choices, identity: str) -> None:
        self.choices, self._identity = choices, identity
        self.desk = Desk(model, choices.slots, choices.queue)
        self.planner = Planner(model, self.desk.context_length, True, OPENAI_SAMPLING, "deepseek")

    def check_identity(self, request: Message) -> None:
        """A port can pass from one model's back end to another's. LocalAI looks for these very words."""
        if self._identity and request.ModelIdentity not in ("", self._identity):
            names = f"{self._identity!r:.200} is loaded, but the request is for {request.ModelIdentity!r:.200}"
            raise ApiError(f"model identity mismatch: {names}. Load that model.", 404)
