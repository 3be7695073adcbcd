"""The self-check: a sample of each recording, held against transformers' own forward pass."""
