"""The part that runs in an engine's own Python, where eaglekit is not installed."""
