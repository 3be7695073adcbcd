"""A tiny seeded model of every family that transformers has and an engine can draft for."""
