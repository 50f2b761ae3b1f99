"""Plans the way from one GGUF file to another of a different type."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gguf import GGML_QUANT_VERSION

from .._errors import Error, naming_files
from .._names import unsplit_name
from .gguf.edit import edited_entries
from .gguf.reader import GgufFile, is_models_key
from .gguf.writer import entry
from .options import FilePath, Options
from .output import output_path
from .pipeline import Conversion
from .quantize.importance import RECORD_PREFIX
from .quantize.mixes import MIXES, PER_LAYER_TABLE, check_type_name
from .quantize.recipe import Recipe


def _model_name(file: GgufFile) -> str:
    """The file's name without its type: `Mine` for Mine-F16.gguf."""
    stem = unsplit_name(file.path.name).removesuffix(".gguf")
    return re.sub(rf"(?<=.)[-_.]{file.type_name}$", "", stem, flags=re.IGNORECASE)


@naming_files()
def plan(
    source: Path,
    output: FilePath | None,
    type_name: str,
    options: Options,
    *,
    force: bool = False,
    allow_requantize: bool = False,
    leave_output_tensor: bool = False,
    keep_split: bool = False,
    settings: Sequence[str] = (),
    output_type: str | None = None,
    embedding_type: str | None = None,
) -> Conversion:
    type_name = check_type_name(type_name, "copy")
    mix, file = MIXES.get(type_name), GgufFile.joined(source)
    if file.metadata.get("general.type") == "adapter":
        raise Error(f"{source} is an adapter, not a model. `ggsmith convert` merges an adapter's folder into its base.")
    if "token_embd.weight" not in file.tensors:
        raise Error(f"{source} is not a text model. For a projector, use `ggsmith convert --mmproj-type`.")
    entries = {key: encoded for key, encoded in edited_entries(file, settings, ()).items() if is_models_key(key)}
    if mix:
        entries = {key: encoded for key, encoded in entries.items() if not key.startswith(RECORD_PREFIX)}
        for key, value in (("general.file_type", mix.file_type), ("general.quantization_version", GGML_QUANT_VERSION)):
            entries[key] = entry(key, int(value))
    if keep_split and len(file.paths) > 1:
        options = replace(options, split_max_tensors=math.ceil(len(file.tensors) / len(file.paths)))
    if own_output := file.tensors.get("output.weight"):
        output_type = own_output.type.name if leave_output_tensor else output_type
    else:
        output_type, embedding_type = None, embedding_type or output_type
    rules = [
        f"^{name}\\.weight={type_}"
        for name, type_ in (("output", output_type), ("token_embd", embedding_type))
        if type_
    ]
    rules += options.tensor_types
    if embedding_type and PER_LAYER_TABLE in file.tensors:  # last, so that a --tensor-type for it wins
        rules.append(f"^{PER_LAYER_TABLE}={embedding_type}")
    options = replace(options, tensor_types=rules)
    path = source.with_name(f"ggml-model-{type_name.upper()}.gguf")
    if output:
        label = options.size_label or (type_name if mix else file.type_name)
        path = output_path(output, f"{_model_name(file)}-{label}.gguf", label)
    recipe = Recipe(path, file.metadata, entries, file.tensors, mix, options)
    for name in recipe.matrices:
        had = file.tensors[name].type
        may_change = (recipe.types[name] != had or options.calibrate or options.size) and not recipe.keeps_blocks(name)
        if file.tensors[name].block_size > 1 and may_change and not allow_requantize:
            raise Error(
                f"{source} is quantized already: {name} is {had.name}, and quantizing twice adds up the errors. "
                "Start from a 16-bit file, or pass --allow-requantize."
            )
    return Conversion(None, recipe, {}, options, set(file.paths), force)
