"""An MTP head as a proposer. Its layers are those of its family in transformers."""
