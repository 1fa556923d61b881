"""Momentum, with a rate that warms up and then falls in stages."""

import paddle

from classifier.command_line import setting


def build_optimizer(config, parameters=None):
    """Return the optimizer and its scheduler.

    The scheduler counts epochs, not steps, so it keeps its meaning on another number of ranks.
    """
    rate = setting(config, "Optimizer.lr.learning_rate")
    warmup = config["Optimizer"]["lr"].get("warmup_epoch") or 0
    milestones = [epoch - warmup for epoch in setting(config, "Optimizer.lr.decay_epochs")]
    scheduler = paddle.optimizer.lr.MultiStepDecay(float(rate), milestones, gamma=0.1)
    if warmup:
        scheduler = paddle.optimizer.lr.LinearWarmup(scheduler, warmup, rate / (warmup + 1), rate)
    optimizer = paddle.optimizer.Momentum(
        scheduler,
        momentum=setting(config, "Optimizer.momentum"),
        weight_decay=float(setting(config, "Optimizer.weight_decay")),
        parameters=parameters,
    )
    return optimizer, scheduler
