"""A target's recorded answers and hidden states: the records, their file format, and the cache."""
