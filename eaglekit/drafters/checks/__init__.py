"""Static checks that hold whatever the engine."""
