"""The files that trainers and engines keep a drafter in."""
