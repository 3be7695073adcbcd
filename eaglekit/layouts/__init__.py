"""Readers that turn each trainer's spelling of a checkpoint into the canonical drafter."""
