"""`run`'s replies in a chat: the content and the calls go to stdout, and reasoning that is apart to stderr."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._generate.replies.deltas import Delta, joined
from .._generate.replies.plan import ReplyPlan
from .._generate.replies.tools import ToolUse
from .._generate.sampling import Sampling
from .._generate.session import Session


@dataclass(frozen=True)
class Answerer:
    model: Session
    limit: int | None
    sampling: Sampling
    grammar: str | dict[str, Any] | None
    use: ToolUse
    reasoning_format: str
    reasoning_effort: str | None

    def plan(self, messages: Sequence[Mapping[str, Any]]) -> ReplyPlan:
        chat = self.model.chat_format(self.use.listed)
        variables = chat.effort_variables(self.reasoning_effort)
        prompt = self.model.chat_prompt(messages, options=variables, tools=self.use.listed)
        # A call that was required has been made, and its result wants an answer.
        use = ToolUse(self.use.listed, self.use.listed) if messages[-1]["role"] == "tool" else self.use
        return ReplyPlan(chat, prompt, use, self.grammar, self.reasoning_format)

    def print_reply(self, plan: ReplyPlan, deltas: list[Delta], reuses_cache: bool) -> None:
        """`deltas` gets each as it comes, so that it has those of a reply that is interrupted."""
        is_reasoning = False
        for delta in self.model.reply(plan, self.limit, self.sampling, reuses_cache):
            deltas.append(delta)
            if delta.reasoning and not plan.showing.in_content:
                is_reasoning = True
                print(delta.reasoning, end="", file=sys.stderr, flush=True)
            if is_reasoning and (delta.content or delta.calls):
                is_reasoning = False
                print("\n", file=sys.stderr, flush=True)
            print(delta.content, end="", flush=True)
        reply = joined(deltas)
        if reply.content or not reply.calls:
            print(flush=True)
        for call in (call for call in reply.calls if call.is_whole):
            print(
                json.dumps({"name": call.name, "arguments": json.loads(call.arguments)}, ensure_ascii=False), flush=True
            )
