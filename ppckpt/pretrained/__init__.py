"""Fine-tuning: the one kind of load that may skip weights, and that reports each one it skips."""

from ppckpt.pretrained.loading import load_configured, load_pretrained
from ppckpt.pretrained.report import LoadReport

__all__ = ["LoadReport", "load_configured", "load_pretrained"]
