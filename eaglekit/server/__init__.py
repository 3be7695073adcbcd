"""A running engine: its answers to recorded prompts, and what it counted."""
