"""A running engine: its answers, its counters and its hidden states."""
