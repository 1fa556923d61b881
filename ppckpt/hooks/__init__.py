"""Hooks that give other projects' unedited trainers ppckpt's checkpoints.

`install` puts them in place when a suite is imported. `loop` saves, stops and resumes between a
trainer's batches. Each trainer's module says where its objects are, in a `contract`.
"""
