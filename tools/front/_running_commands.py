"""The commands that use a model: `run`, `tokenize` and `bench`."""

import argparse
import dataclasses
import json
import logging
import os
import signal
from pathlib import Path
from typing import Any, NoReturn

from . import _native
from ._conversion_commands import text_argument
from ._errors import Error
from ._model import Model
from ._prompts import MARKER, ImageSource, Prompt, cut_at_markers, has_markers, projector_beside
from ._sampling import Sampling


def _fetch(reference: str, is_projector: bool = False) -> Path:
    from ._hub import fetch

    return fetch(reference, is_projector)


def _open_model(args: argparse.Namespace, **options: Any) -> Model:
    path = args.model if args.hf is None else _fetch(args.hf)
    # Nothing is left to clean up, and a handler would wait for the engine.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    return Model(path, **options)


def _projector(args: argparse.Namespace) -> Path | None:
    """It is looked for, or fetched, only for a prompt with pictures."""
    if args.no_mmproj and args.images:
        raise Error("--image needs the model's projector. Leave out --no-mmproj.")
    if args.no_mmproj or args.mmproj or not args.images:
        return None if args.no_mmproj else args.mmproj
    if args.hf is not None:
        return _fetch(args.hf, is_projector=True)
    if Path(args.model).is_file() and not projector_beside(Path(args.model)).exists():
        raise Error(
            f"--image needs a projector, and there is no {projector_beside(Path(args.model))}. Give it with --mmproj."
        )
    return projector_beside(Path(args.model).absolute())


def _parts(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Pictures go before a text that has no markers. They are decoded now, before any download."""
    images: list[ImageSource] = []
    if args.images:
        from ._images import read_image

        images += map(read_image, args.images)
    texts, images = cut_at_markers(
        args.prompt if has_markers(args.prompt) else MARKER * len(images) + args.prompt, images
    )
    parts: list[dict[str, Any]] = [{"type": "text", "text": texts[0]}]
    for image, text in zip(images, texts[1:], strict=True):
        parts += [{"type": "image", "image": image}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""]


def _prompt(model: Model, args: argparse.Namespace, parts: list[dict[str, Any]]) -> str | list[int] | Prompt:
    if not args.images:
        return model.chat_prompt([{"role": "user", "content": args.prompt}]) if args.chat else args.prompt
    if args.chat or model._bytes("gs_model_string", b"tokenizer.chat_template") is not None:
        return model.chat_prompt([{"role": "user", "content": parts}])
    logging.getLogger("ggsmith").warning("the model has no chat template, so the prompt is continued as it stands.")
    return model.prompt(
        "".join(part.get("text", MARKER) for part in parts), [part["image"] for part in parts if "image" in part]
    )


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    plain = {name: getattr(args, name) for name in ("threads", "cache_type_k", "cache_type_v", "gpu_layers", "device")}
    return plain | {"context": args.ctx_size, "override_tensor": ";".join(args.override_tensor)}


def run(args: argparse.Namespace) -> None:
    args.seed = None if args.seed == -1 else args.seed
    sampling = Sampling(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Sampling)})
    parts = _parts(args)
    with _open_model(args, mmproj=_projector(args), **model_options(args)) as model:
        prompt = _prompt(model, args, parts)
        limit = None if args.n_predict == -1 else args.n_predict
        for piece in model.stream(prompt, max_tokens=limit, sampling=sampling):
            print(piece, end="", flush=True)
    print()


def tokenize(args: argparse.Namespace) -> None:
    with _open_model(args) as model:
        print(json.dumps(model.tokenize(args.prompt)))


def bench(arguments: list[str]) -> NoReturn:
    """Hands over to the native program, which knows every flag but -hf."""
    while found := [i for i, word in enumerate(arguments[:-1]) if word in ("-hf", "--hf-repo")]:
        arguments[found[0] : found[0] + 2] = ["-m", str(_fetch(arguments[found[0] + 1]))]
    program = str(_native.engine_folder() / "bin/ggsmith-bench")
    os.execv(program, [program, *arguments])


def add_model_and_prompt(command: argparse.ArgumentParser) -> None:
    model = command.add_mutually_exclusive_group(required=True)
    model.add_argument("-m", "--model", metavar="GGUF")
    model.add_argument(
        "-hf", "--hf-repo", dest="hf", metavar="REPO[:TYPE]", help="a hub model; a checkpoint is converted once"
    )
    command.add_argument("-p", "--prompt", required=True, type=text_argument, metavar="TEXT")


def layer_count(text: str) -> int:
    return {"all": 2**31 - 1, "auto": -1}.get(text) or int(text)


def add_engine_options(command: argparse.ArgumentParser) -> None:
    for side, what in (("k", "keys"), ("v", "values")):
        explanation = f"the cached {what}' type: f16, q8_0 or f32 (default f16)"
        command.add_argument(f"-ct{side}", f"--cache-type-{side}", default="f16", metavar="TYPE", help=explanation)
    layers = "how many layers a GPU runs, or all (default: all, if there is a GPU)"
    command.add_argument("-ngl", "--n-gpu-layers", dest="gpu_layers", type=layer_count, metavar="N", help=layers)
    command.add_argument(
        "-dev", "--device", metavar="NAME", help="such as CUDA0, SYCL0 or CPU (default: the first GPU)"
    )
    rules = "places the tensors that match, as in exps=CPU"
    command.add_argument("-ot", "--override-tensor", action="append", default=[], metavar="PATTERN=BUFFER", help=rules)


def add_run_options(command: argparse.ArgumentParser) -> None:
    add_model_and_prompt(command)
    add_engine_options(command)
    command.add_argument("--chat", action="store_true", help="wrap the prompt in the model's chat template")
    command.add_argument(
        "--image",
        dest="images",
        action="extend",
        nargs="+",
        default=[],
        metavar="FILE",
        help=f"pictures, at each {MARKER} or else first",
    )
    command.add_argument(
        "--mmproj", type=Path, metavar="GGUF", help="default: mmproj-<the model's name>, or the hub model's"
    )
    command.add_argument("--no-mmproj", action="store_true", help="neither fetch nor load a projector")
    for flags, name, kind, explanation in (
        (
            ("-n", "--n-predict"),
            "n_predict",
            int,
            "most tokens to generate (default: until the model or the context ends)",
        ),
        (("-c", "--ctx-size"), "ctx_size", int, "context length (default: the model's, up to 32768)"),
        (("-t", "--threads"), "threads", int, "default: one for each usable core"),
        (("--temp",), "temperature", float, "0 is greedy (default %(default)s)"),
        (("--top-k",), "top_k", int, "0 is off (default %(default)s)"),
        (("--top-p",), "top_p", float, "1 is off (default %(default)s)"),
        (("--min-p",), "min_p", float, "0 is off (default %(default)s)"),
        (("--repeat-penalty",), "repeat_penalty", float, "1 is off (default %(default)s)"),
        (
            ("--repeat-last-n",),
            "repeat_last_n",
            int,
            "tokens that the penalty looks at; -1 is all (default %(default)s)",
        ),
        (("-s", "--seed"), "seed", int, "default: random"),
    ):
        command.add_argument(
            *flags, dest=name, type=kind, metavar="N", default=getattr(Sampling, name, None), help=explanation
        )
