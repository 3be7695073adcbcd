"""Plain decoding, with continuous batching."""
