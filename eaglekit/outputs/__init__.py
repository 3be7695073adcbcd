"""The one place that decides what a command may write or replace."""
