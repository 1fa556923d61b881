"""Weights apart from any live model: their keys, their layout in PyTorch, and their labels."""
