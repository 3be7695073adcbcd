"""Measuring by really decoding, beside the target."""
