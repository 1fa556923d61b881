"""Checks the weights that a suite is about to evaluate or export.

The suites pass over a tensor that does not fit, which is right for fine-tuning. An evaluation or
an export would then use random values for it, and still end well.
"""

import logging
from typing import Any

from ppckpt import run_events
from ppckpt.errors import CheckpointError, MismatchError, some_of
from ppckpt.load.labels import warn_of_other_labels
from ppckpt.projects import layouts
from ppckpt.runs.lookup import read_contents

logger = logging.getLogger("ppckpt")


def check_weights_fit(model: Any, path: Any, labels: Any = None, *, refuse: bool = True) -> None:
    """Refuse weights of another shape than the model's. Warn of missing ones, and of other labels.

    Without `refuse`, the model's head is not used, and another shape draws only a warning.
    """
    run_events.report("hooked")
    stored = _shapes_at(path)
    if stored is None:
        return
    needed = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    mismatched = [
        f"{key} is {list(stored[key])} there and {list(shape)} in the model"
        for key, shape in needed.items()
        if key in stored and stored[key] != shape
    ]
    if mismatched:
        message = (
            f"{path} does not fit this model: {some_of(mismatched, 3)}. Those weights would be "
            "random. Use the config, the dictionary and the number of classes that it was "
            "trained with."
        )
        if refuse:
            raise MismatchError(message)
        logger.warning("%s", message)
    elif refuse:
        warn_of_other_labels(_weights_file(path), labels)
    if missing := [key for key in needed if key not in stored]:
        logger.warning("%s has no weights under the keys %s.", path, some_of(missing, 3))


def warn_of_random_weights(keys: str) -> None:
    run_events.report("hooked")
    logger.warning("No weights are named, so this model's are random. Set %s.", keys)


def _weights_file(path: str) -> str:
    return path.removesuffix(layouts.WEIGHTS) + layouts.WEIGHTS


def _shapes_at(path: Any) -> dict[str, tuple[int, ...]] | None:
    """Return None for a path that the suite downloads, or has its own error for."""
    if not isinstance(path, str) or path.startswith(("http://", "https://")):
        return None
    try:
        tensors = read_contents(_weights_file(path), lambda contents: contents.weights.tensors)
    except CheckpointError:
        return None
    return {key: tuple(tensor.shape) for key, tensor in tensors.items()}
