"""Ending a run as soon as its prompts have shown what was asked."""
