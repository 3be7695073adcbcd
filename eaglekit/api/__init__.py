"""One function for each command; all orchestration."""
