"""What a checkpoint says of its quantization, and the refusal of layouts that are not known."""

from dataclasses import replace

from ..config import Config, optional_config
from ..source import Folder

REMEDY = (
    "Use the original checkpoint, or one in FP8, MXFP4, NVFP4, GPTQ, AWQ (GEMM), "
    "compressed-tensors' integers or bitsandbytes' 4 bits."
)
_METHODS = ("gptq", "awq", "bitsandbytes", "fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4", "modelopt")
_FORMATS: tuple[str, ...] = ("gptq", "gptq_v2", "gemm", "dense")
_FORMATS += tuple(
    f"{kind}-quantized" for kind in ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")
)
_MODELOPT_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token")
_MODELOPT_FILE = "hf_quant_config.json"


def _insist(settings: Config, name: str, *allowed: object) -> None:
    value = settings.get(name)
    if value and (value.lower() if isinstance(value, str) else value) not in allowed:
        raise settings.refusal(name, REMEDY)


def _subsections(settings: Config, name: str) -> list[Config]:
    section = settings.section(name)
    return [section.section(key) for key, value in section.fields.items() if isinstance(value, dict)]


def quantization_of(config: Config) -> Config:
    """Empty for plain weights. compression_config is llm-compressor's older name."""
    inner = config.get("text_config")
    holders = [config, *([config.section("text_config")] if isinstance(inner, dict) else [])]
    sections = (holder.section(name) for holder in holders for name in ("quantization_config", "compression_config"))
    return next((section for section in sections if section.fields), Config(config.path, {}))


def with_modelopt_file(config: Config, source: Folder) -> Config:
    """ModelOpt's older exports keep their settings in a file of their own."""
    if quantization_of(config).fields or not source.has(_MODELOPT_FILE):
        return config
    settings = optional_config(source, _MODELOPT_FILE).section("quantization")
    check_method(Config(settings.path, {"quantization_config": settings.fields}))
    return replace(config, fields=config.fields | {"quantization_config": settings.fields})


def check_method(config: Config) -> None:
    """Refuses the layouts that are not known, which must never be mistaken for those that are."""
    settings = quantization_of(config)
    _insist(settings, "quant_method", *_METHODS)
    for name in ("load_in_8bit", "is_marlin_format", "rotation", "adapter"):
        _insist(settings, name)
    if settings.section("transform_config").fields not in ({}, {"config_groups": {}}):
        raise settings.refusal("transform_config", REMEDY)
    if settings.section("sparsity_config").get("format", "dense") != "dense":  # which only counts the zeros
        raise settings.refusal("sparsity_config", "Use a checkpoint where its format is dense.")
    _insist(settings, "checkpoint_format", *_FORMATS)
    _insist(settings, "format", *_FORMATS, "mixed-precision")  # in which each group has its own
    for group in _subsections(settings, "config_groups"):
        _insist(group, "format", *_FORMATS)
    _insist(settings, "quant_algo", *_MODELOPT_ALGORITHMS, "mixed_precision")
    for layer in _subsections(settings, "quantized_layers"):
        _insist(layer, "quant_algo", *_MODELOPT_ALGORITHMS)
    if str(settings.get("quant_method")).lower() == "awq":
        _insist(settings, "version", "gemm")
