"""Local and Hub files: reading headers, streaming tensors, and writing without loss."""
