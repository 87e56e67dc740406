"""Weights on disk: our own checkpoints, and the pretrained models of other people."""
