"""Each trainer's spelling of a checkpoint, to and from the canonical drafter."""
