"""The reference decoder: the target, the drafter, the live loop, traces and replay."""
