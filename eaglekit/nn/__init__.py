"""Attention, KV caches, sampling and devices, for the target and the drafters alike."""
