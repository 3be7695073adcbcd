"""Quantized weights, read as the floats that they stand for."""
