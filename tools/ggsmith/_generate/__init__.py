"""Runs a model: prompts, chat templates, sampling and grammars. `session` is the way in."""
