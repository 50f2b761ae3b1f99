"""Times chats whose replies are parsed for calls, against plain completions of the same prompt.

The model's chat template must have tools. Prompts are cached and grammars compiled, as in all but a client's first
turn. Run it from the checkout, with the serve extra installed: python -m tools.bench.tool_calls GGUF
"""

from collections.abc import Callable
from functools import partial

import ggsmith

from .rounds import print_table
from .serving import arguments, rate, serving, stream, streamed_tokens

# No call of it is complete before the reply is cut off.
STORY = {"type": "object", "properties": {"text": {"type": "string", "minLength": 4000}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": "save", "description": "Saves a story.", "parameters": STORY}}]
MESSAGES = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
PLAIN = "Plain, tokens/s"


def _chat(port: int, tokens: int, choice: str, seed: int) -> int:
    body = {"messages": MESSAGES, "tools": TOOLS, "tool_choice": choice, "max_tokens": tokens, "seed": seed}
    return streamed_tokens(port, "/v1/chat/completions", body | {"chat_template_kwargs": {"enable_thinking": False}})


def _round(clients: dict[str, Callable[[int], int]], number: int) -> dict[str, float]:
    rates = {name: rate(clients[name], 1) for name in list(clients)[:: 1 if number % 2 else -1]}
    return {name: rates[name] / (1 if name == PLAIN else rates[PLAIN]) for name in clients}


def main() -> None:
    args = arguments(__doc__)
    with ggsmith.Model(args.file) as model:
        prompt = model.chat_prompt(MESSAGES, tools=TOOLS, enable_thinking=False)
    with serving("-m", args.file, "-t", args.threads, "-np", args.clients) as (_, port):
        clients: dict[str, Callable[[int], int]] = {
            PLAIN: partial(stream, port, args.generate, prompt=prompt),
            "Text that is parsed for calls / plain": partial(_chat, port, args.generate, "auto"),
            "A call under its grammar / plain": partial(_chat, port, args.generate, "required"),
        }
        _round(clients, 0)
        print_table([_round(clients, number) for number in range(args.rounds)])


if __name__ == "__main__":
    main()
