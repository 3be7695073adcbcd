"""A target's recorded answers and features: the format, its identity, the cache, and where a trace comes from."""
