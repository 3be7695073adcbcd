"""Prompt sets: the built-in one, files and Hub datasets."""
