"""Tiny models, an independent oracle, and other things that tests build on."""
