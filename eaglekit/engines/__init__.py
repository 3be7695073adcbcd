"""Profiles that say which drafter each engine would build from a checkpoint."""
