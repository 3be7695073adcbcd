"""The steps of loading a drafter that the engines have in common."""
