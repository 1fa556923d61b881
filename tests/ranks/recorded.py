"""The job of test_weights_record.py, which each rank runs."""

from ranks.jobs import saver
from ranks.layouts import Job

from ppckpt import load_pretrained


def load_save_and_resume(layout, original, folder):
    job = Job(layout, 1, family="stages")
    load_pretrained(job.model, original, rename={"fc1": "up"}, framework="torch", strict=True)
    with saver(job, folder / "first") as checkpointer:
        checkpointer.save(step=0)
    job = Job(layout, 2, family="stages")
    with saver(job, folder / "first") as checkpointer:
        checkpointer.restore()
    with saver(job, folder / "second") as checkpointer:
        checkpointer.save(step=0)
