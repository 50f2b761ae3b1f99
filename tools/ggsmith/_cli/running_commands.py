"""The commands that use a model: `run`, `tokenize` and `bench`."""

import argparse
import json
import logging
import os
import signal
from pathlib import Path
from typing import Any, NoReturn

from .._binding.handles import GENERATES
from .._binding.locations import engine_folder
from .._errors import Error
from .._generate.prompts import MARKER, ImageSource, Tokens, cut_at_markers, has_markers
from .._generate.replies.plan import REASONING_FORMATS
from .._generate.replies.tools import ToolUse, read_tools, tool_use
from .._generate.sampling import Sampling
from .._generate.session import Session
from .._names import find_projector, projector_beside
from .adapter_flags import add_adapter_options
from .answering import Answerer
from .conversion_commands import text_argument
from .draft_flags import add_draft_options, draft_options
from .sampling_flags import add_sampling_options, sampling_of


def _fetch(reference: str, is_projector: bool = False) -> Path:
    from .hub import fetch

    return fetch(reference, is_projector)


def open_model(args: argparse.Namespace, **options: Any) -> Session:
    path = args.model if args.hf is None else _fetch(args.hf)
    # Nothing is left to clean up, and a handler would wait for the engine.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    return Session(path, **options)


def any_projector(args: argparse.Namespace) -> Path | None:
    """The one that was given, or the model's own if it has one."""
    if args.no_mmproj:
        return None
    if args.mmproj:
        return Path(args.mmproj)
    if args.hf is not None:
        from .hub import has_projector

        return _fetch(args.hf, is_projector=True) if has_projector(args.hf) else None
    return find_projector(Path(args.model))


def _projector(args: argparse.Namespace) -> Path | None:
    """For one prompt it is looked for, or fetched, only if that has pictures."""
    if not args.images:
        return any_projector(args) if args.mmproj or args.prompt is None else None
    if args.no_mmproj:
        raise Error("--image needs the model's projector. Leave out --no-mmproj.")
    if args.hf is not None and not args.mmproj:
        return _fetch(args.hf, is_projector=True)
    found = any_projector(args)
    if not found and Path(args.model).is_file():
        raise Error(
            f"--image needs a projector, and there is no {projector_beside(Path(args.model))}. Give it with --mmproj."
        )
    return found


def _text_or_file(argument: str) -> str:
    if not os.path.isfile(argument):  # noqa: PTH113 - Path's raises for a text that is too long for a name
        return argument
    from .._convert.checkpoint.source import read_text

    return read_text(Path(argument))


def _grammar(args: argparse.Namespace) -> str | dict[str, Any] | None:
    if args.json_schema is None:
        return None if args.grammar is None else _text_or_file(args.grammar)
    from .._convert.checkpoint.json_text import parse_json

    text, origin = _text_or_file(args.json_schema), f"--json-schema {args.json_schema:.80}"
    is_file = text is not args.json_schema
    # Other texts are most likely the name of a file that is missing.
    schema = parse_json(text, origin) if is_file or text.lstrip().startswith("{") else None
    if not isinstance(schema, dict):
        raise Error(f"{origin} is not a JSON schema. Give a JSON object, or a file that holds one.")
    return schema


def _tool_use(args: argparse.Namespace) -> ToolUse:
    tools: Any = []
    if args.tools is not None:
        from .._convert.checkpoint.json_text import parse_json

        text, origin = _text_or_file(args.tools), f"--tools {args.tools:.80}"
        tools = parse_json(text, origin) if text is not args.tools or text.lstrip().startswith("[") else None
        if not isinstance(tools, list):
            raise Error(f"{origin} is no list of tools. Give a JSON list in OpenAI's form, or a file that holds one.")
    named = {"type": "function", "function": {"name": args.tool_choice}}
    choice = args.tool_choice if args.tool_choice in ("auto", "none", "required") else named
    return tool_use(read_tools(tools), choice, is_parallel=True)


def _parts(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Pictures go before a text that has no markers. They are decoded now, before any download."""
    images: list[ImageSource] = []
    if args.images:
        from .._generate.images import read_image

        images += map(read_image, args.images)
    text = args.prompt or ""
    texts, images = cut_at_markers(text if has_markers(text) else MARKER * len(images) + text, images)
    parts: list[dict[str, Any]] = [{"type": "text", "text": texts[0]}]
    for image, text in zip(images, texts[1:], strict=True):
        parts += [{"type": "image", "image": image}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""]


def _prompt(model: Session, args: argparse.Namespace, parts: list[dict[str, Any]]) -> str | Tokens:
    if not args.images:
        return str(args.prompt)
    logging.getLogger("ggsmith").warning("the model has no chat template, so the prompt is continued as it stands.")
    return model.prompt(
        "".join(part.get("text", MARKER) for part in parts), [part["image"] for part in parts if "image" in part]
    )


def device_options(args: argparse.Namespace) -> dict[str, Any]:
    plain = {name: getattr(args, name) for name in ("threads", "gpu_layers", "device", "lora")}
    return plain | {"override_tensor": ";".join(args.override_tensor)}


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    cache = {"context": args.ctx_size, "cache_type_k": args.cache_type_k, "cache_type_v": args.cache_type_v}
    return device_options(args) | cache | draft_options(args)


def run(args: argparse.Namespace) -> None:
    sampling = sampling_of(args)
    parts = _parts(args)
    grammar, use = _grammar(args), _tool_use(args)
    limit = None if args.n_predict == -1 else args.n_predict
    with open_model(args, mmproj=_projector(args), **model_options(args)) as model:
        model.handle.check_purpose(GENERATES)
        answerer = Answerer(model, limit, sampling, grammar, use, args.reasoning_format, args.reasoning_effort)
        if args.prompt is None:
            from .interactive import Chat

            Chat(answerer, parts).run()
        elif args.chat or args.tools or args.reasoning_effort or (args.images and model.has_chat_template):
            plan = answerer.plan([{"role": "user", "content": parts if args.images else args.prompt}])
            answerer.print_reply(plan, [], reuses_cache=False)
        else:
            for piece in model.stream(_prompt(model, args, parts), limit, sampling, grammar):
                print(piece, end="", flush=True)
            print()


def tokenize(args: argparse.Namespace) -> None:
    with open_model(args) as model:
        print(json.dumps(model.tokenize(args.prompt)))


def bench(arguments: list[str]) -> NoReturn:
    """Hands over to the native program, which knows every flag but -hf."""
    for i in range(len(arguments) - 1):
        if arguments[i] in ("-hf", "--hf-repo"):
            arguments[i : i + 2] = ["-m", str(_fetch(arguments[i + 1]))]
    program = str(engine_folder() / "bin/ggsmith-bench")
    os.execv(program, [program, *arguments])


def add_model(command: argparse.ArgumentParser) -> None:
    model = command.add_mutually_exclusive_group(required=True)
    model.add_argument("-m", "--model", metavar="GGUF")
    model.add_argument(
        "-hf", "--hf-repo", dest="hf", metavar="REPO[:TYPE]", help="a hub model; a checkpoint is converted once"
    )


def add_tokenize_options(command: argparse.ArgumentParser) -> None:
    add_model(command)
    command.add_argument("-p", "--prompt", required=True, type=text_argument, metavar="TEXT")


def layer_count(text: str) -> int:
    return {"all": 2**31 - 1, "auto": -1}.get(text) or int(text)


def add_engine_options(command: argparse.ArgumentParser, default_context: str) -> None:
    command.add_argument(
        "--mmproj", type=Path, metavar="GGUF", help="default: mmproj-<the model's name>, or the hub model's"
    )
    command.add_argument("--no-mmproj", action="store_true", help="neither fetch nor load a projector")
    command.add_argument("-c", "--ctx-size", type=int, metavar="N", help=f"context length (default: {default_context})")
    for side, what in (("k", "keys"), ("v", "values")):
        explanation = f"the cached {what}' type: f16, q8_0 or f32 (default f16)"
        command.add_argument(f"-ct{side}", f"--cache-type-{side}", default="f16", metavar="TYPE", help=explanation)
    add_device_options(command)
    add_draft_options(command)


def add_device_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("-t", "--threads", type=int, metavar="N", help="default: one for each usable core")
    layers = "how many layers a GPU runs, or all (default: all, if there is a GPU)"
    command.add_argument("-ngl", "--n-gpu-layers", dest="gpu_layers", type=layer_count, metavar="N", help=layers)
    command.add_argument(
        "-dev", "--device", metavar="NAME", help="such as CUDA0, SYCL0 or CPU (default: the first GPU)"
    )
    rules = "places the tensors that match, as in exps=CPU"
    command.add_argument("-ot", "--override-tensor", action="append", default=[], metavar="PATTERN=BUFFER", help=rules)
    add_adapter_options(command)


def add_reasoning_format(command: argparse.ArgumentParser) -> None:
    places = "where reasoning goes: none leaves it in the content, deepseek gives it apart, deepseek-legacy does both"
    command.add_argument("--reasoning-format", choices=REASONING_FORMATS, default="auto", help=places)


def add_run_options(command: argparse.ArgumentParser) -> None:
    add_model(command)
    command.add_argument("-p", "--prompt", type=text_argument, metavar="TEXT", help="default: an interactive chat")
    add_engine_options(command, "the model's, up to 32768")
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
    rules = command.add_mutually_exclusive_group()
    rules.add_argument(
        "-j", "--json-schema", type=text_argument, metavar="JSON|FILE", help="the reply follows this schema"
    )
    rules.add_argument("--grammar", type=text_argument, metavar="TEXT|FILE", help="or this grammar, in GBNF or Lark")
    tools = "a list of tools in OpenAI's form; each call is printed as a line of JSON"
    command.add_argument("--tools", type=text_argument, metavar="JSON|FILE", help=tools)
    command.add_argument(
        "--tool-choice", default="auto", metavar="CHOICE", help="auto, none, required or a tool's name"
    )
    effort = "such as none, low, medium or high"
    command.add_argument("--reasoning-effort", type=text_argument, metavar="EFFORT", help=effort)
    add_reasoning_format(command)
    limit = "most tokens to generate (default: until the model or the context ends)"
    command.add_argument("-n", "--n-predict", type=int, metavar="N", help=limit)
    add_sampling_options(command, Sampling())
