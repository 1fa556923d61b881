"""Train an image classifier. Stop it at any moment and run the same command to go on."""

import datetime
import logging
import time

from classifier.command_line import Config, argument_parser, choose, configured, setting
from classifier.data import build_loader, checked
from classifier.job import METRICS, build_classifier, evaluate

import ppckpt

logger = logging.getLogger("train")


def train(config: Config) -> None:
    epoch_num = setting(config, "Global.epoch_num", int)
    print_step = setting(config, "Global.print_batch_step", int, 10)
    choose({name: name for name in METRICS}, config, "Global.main_indicator")
    classifier = build_classifier(config)
    train_loader, eval_loader = build_loader(config, "Train"), build_loader(config, "Eval")
    model, optimizer = classifier.model, classifier.optimizer
    # The Loop keeps the position itself. Earlier releases' checkpoints have it under this name.
    extras = {"sampler": train_loader.batch_sampler, **classifier.extras}

    with ppckpt.Loop(config, model, optimizer, extras=extras, shards=classifier.shards) as loop:
        progress = Progress(loop.step, epoch_num * len(train_loader))
        for epoch in loop.epochs(epoch_num):
            for images, labels in checked(loop.batches(train_loader)):
                loss, rate = classifier.train_step(images, labels), classifier.scheduler()
                loop.log({"train/loss": loss})
                if print_step and loop.step % print_step == 0:
                    line = "epoch %d/%d, step %d, loss %.4f, lr %.4g, ETA %s"
                    eta = progress.eta(loop.step)
                    logger.info(line, epoch, epoch_num, loop.step, loss, rate, eta)
            classifier.scheduler.step()
            metrics = evaluate(classifier, eval_loader)
            line = "epoch %d/%d, eval acc %.4f, loss %.4f"
            logger.info(line, epoch, epoch_num, metrics["acc"], metrics["loss"])
            loop.score(metrics)
    logger.info("best metric: %s", loop.best)


class Progress:
    def __init__(self, first_step: int, last_step: int) -> None:
        self.first_step, self.last_step, self.started = first_step, last_step, time.monotonic()

    def eta(self, step: int) -> datetime.timedelta:
        seconds_per_step = (time.monotonic() - self.started) / (step - self.first_step)
        return datetime.timedelta(seconds=round(seconds_per_step * max(self.last_step - step, 0)))


if __name__ == "__main__":
    with configured(argument_parser(__doc__).parse_args()) as config:
        train(config)
