"""`scons gguf`: verified GGUF files as targets, made by the ggsmith that is installed beside SCons."""

import logging
import sys
from pathlib import Path

from ..ggsmith._toolchain.errors import stop
from .engine import Engine
from .options import listed
from .project import Project


def _converter_files(project: Project, built: Engine) -> list[Path]:
    """A corrected converter or quantizer is a changed input too."""
    from ggsmith import _convert
    from ggsmith._binding.locations import engine_folder

    engine = engine_folder()
    libraries = built.files if engine == project.out.resolve() else sorted(engine.glob("lib/*"))
    return [
        *sorted(Path(_convert.__file__).parent.rglob("*.py")),
        *(path for path in libraries if path.suffix == ".so"),
    ]


def declare(project: Project, built: Engine) -> list[Path]:
    options, commands = project.options, project.commands
    if not options.model or not listed(options.types):
        stop("gguf needs a model and a type. Give model=FOLDER or model=OWNER/NAME, and types=q4_k_m,q8_0.")
    try:
        from ggsmith._convert import pipeline
        from ggsmith._convert.checkpoint import hub
        from ggsmith._convert.quantize import mixes
        from ggsmith._errors import Error, naming_files
        from ggsmith._names import projector_beside
    except ImportError as error:
        stop(f"gguf needs ggsmith in {sys.executable} ({error}). Run `pip install -e '.[verify]'`.")
    logging.getLogger("ggsmith").disabled = True  # each conversion gives the warnings
    try:
        with naming_files():
            types = dict.fromkeys(map(mixes.check_type_name, listed(options.types)))
            folder = hub.open_source(options.model, options.revision or None)
            source, _ = pipeline.open_model(folder, pipeline.Request(None, "auto"))
            len(source.projector_weights if source.vision else source.weights)  # which finds the files
    except Error as error:
        stop(str(error))
    used, outputs = (
        sorted(source.files_used),
        [project.out / f"gguf/{source.source.name}-{name}.gguf" for name in types],
    )
    env = commands.env.Clone()
    env.Decider("content-timestamp")  # gigabytes are read again only if their time has changed
    for output, name in zip(outputs, types, strict=True):
        words = [sys.executable, "-m", "ggsmith", "convert", "--verify", f"--type={name}", f"--output={output}"]
        words += [f"--revision={options.revision}"] * bool(options.revision) + ["--", options.model]
        key = [name, [path.name for path in used]]
        made = [output, projector_beside(output)] if source.vision else [output]
        commands.run("convert", made, [*used, *_converter_files(project, built)], words, key, env=env)
    # One at a time: each uses every core, and holds the model in memory to verify it.
    env.SideEffect(commands.node(project.out / "gguf/turn"), [commands.node(output) for output in outputs])
    return outputs
