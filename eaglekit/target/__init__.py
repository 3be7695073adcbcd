"""Running the target."""
