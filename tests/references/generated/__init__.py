"""Seeded checkpoints and serving options, and what the real engines made of them. See docs/evidence.md."""
