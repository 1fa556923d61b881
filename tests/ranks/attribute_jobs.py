"""What the ranks run in the tests of plain attributes."""

import paddle
from ranks import jobs
from ranks.layouts import Job


def with_weights(job):
    return [layer for layer in job.net.sublayers() if layer._parameters]


def save_with_marks(layout, run, **options):
    job = Job(layout, 0, **options)
    with jobs.saver(job, run) as checkpointer:
        for layer in with_weights(job):
            layer.mark = paddle.distributed.get_rank()
        checkpointer.save(step=1)


def restored_marks(layout, run, **options):
    job = Job(layout, 1, **options)
    with jobs.saver(job, run) as checkpointer:
        checkpointer.restore()
    return {getattr(layer, "mark", None) for layer in with_weights(job)}
