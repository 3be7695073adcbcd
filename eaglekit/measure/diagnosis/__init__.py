"""The search over other readings of a drafter's weights."""
