"""Counting what a drafter gets accepted: replay, the live loop, counters and statistics."""
