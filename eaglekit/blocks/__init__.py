"""The parts of a drafter's layer: for each, its config fields and its weights."""
