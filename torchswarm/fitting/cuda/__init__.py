"""The Triton kernel of local fits."""
