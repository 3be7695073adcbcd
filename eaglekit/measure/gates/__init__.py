"""Decisions on a measurement: floors, baselines and a running server."""
