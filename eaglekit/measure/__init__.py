"""Counting what a proposer gets accepted, and deciding on that."""
