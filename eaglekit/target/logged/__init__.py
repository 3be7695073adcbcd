"""Hidden states for answers that are already written."""
