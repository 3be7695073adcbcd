"""What a drafter is, how it is stored, what can be wrong with it, and what it computes. Each method has a folder."""
