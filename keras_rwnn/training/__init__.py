"""Chains, weight transfer, training methods and checkpoints."""
