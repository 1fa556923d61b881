"""Pieces that let any training loop stop at any moment and resume exactly."""

from ppckpt.data.sampler import ResumableBatchSampler
from ppckpt.data.seeds import seed_step
from ppckpt.training.schedule import SaveSchedule
from ppckpt.training.visualdl_log import VisualDLLog

__all__ = ["ResumableBatchSampler", "SaveSchedule", "VisualDLLog", "seed_step"]
