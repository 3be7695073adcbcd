"""MTP heads."""
