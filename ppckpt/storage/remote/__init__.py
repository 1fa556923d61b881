"""Storage on whatever fsspec reaches."""
