"""From a target's files to a model whose weights are placed."""
