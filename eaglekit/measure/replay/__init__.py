"""Measuring on a trace, without the target."""
