"""Runs a model: prompts, chat templates, sampling and grammars. `model` is the way in."""
