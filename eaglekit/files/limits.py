"""Bounds on untrusted input, far above real use. docs/safety.md lists them."""

CONFIG_BYTES = 32 << 20
RECIPE_BYTES = 1 << 20
HEADER_BYTES = 100 << 20
DATA_BYTES = 2 << 30  # prompt files, reports and tokenizers
NESTING = 64
TENSORS = 1_000_000
DIMENSIONS = 8
DIMENSION = 1 << 31
LAYERS = 1024
PROMPT_CHARACTERS = 4_000_000
PATTERN_SECONDS = 2
