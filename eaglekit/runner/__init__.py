"""The target: loading it, its caches, batching, sampling and workers."""
