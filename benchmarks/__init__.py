"""Speed, memory and error rates, each against a peer or a limit measured in the same run. See docs/benchmarks.md."""
