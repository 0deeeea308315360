"""Attention with torchrand's dropout on its weights, and no matrix of scores."""
