"""EAGLE-3 with latent attention."""
