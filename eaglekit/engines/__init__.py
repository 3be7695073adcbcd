"""Which drafter each engine would build from a checkpoint. An engine is one reader; a release is a data file."""
