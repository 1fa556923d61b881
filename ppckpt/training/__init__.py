"""Pieces that let any training loop stop at any moment and resume exactly."""

from ppckpt.training.sampler import ResumableBatchSampler
from ppckpt.training.schedule import SaveSchedule
from ppckpt.training.seeding import seed_step
from ppckpt.training.visualdl_log import VisualDLLog

__all__ = ["ResumableBatchSampler", "SaveSchedule", "VisualDLLog", "seed_step"]
