"""File formats. Nothing here knows about commits or models."""
