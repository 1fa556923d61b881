"""How the weights of PaddleOCR's static-graph models differ from those of its later ones."""

import re

_DB_HEAD_WORDS = re.compile("binarize|thresh")


def older_name(variable: str) -> str:
    """A variable's name in the static model, whose DB head lacks two words of the later names."""
    return _DB_HEAD_WORDS.sub("", variable)


def is_older_lstm(key: str) -> bool:
    """Whether the key is the LSTM's, which there has transposed matrices and flat biases."""
    return "encoder_rnn" in key
