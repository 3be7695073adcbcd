"""The sections of a report, each made from what a command found."""
