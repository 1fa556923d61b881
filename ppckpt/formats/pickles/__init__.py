"""Pickles, read without running code and written without a copy of their tensors."""
