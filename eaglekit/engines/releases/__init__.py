"""Each release of each engine, as data."""
