"""Where a trace comes from: a file, the cache, the local target or a server."""
