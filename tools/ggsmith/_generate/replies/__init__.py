"""Reasoning and tool calls: how a model's template writes them, and reading and constraining a reply in that form."""
