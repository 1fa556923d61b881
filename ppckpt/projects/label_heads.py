"""Where PaddleOCR's recognition heads keep one row for each character of the dictionary.

Special tokens stand before and after the characters, as each head's label encoder adds them.
"""

from collections.abc import Sequence
from typing import Any

from ppckpt.weights.labels import Rows


def _linear(name: str, before: int, after: int) -> dict[str, Rows]:
    return {f"{name}.weight": Rows(1, before, after), f"{name}.bias": Rows(0, before, after)}


def _embedding(name: str, before: int, after: int) -> dict[str, Rows]:
    return {f"{name}.weight": Rows(0, before, after)}


# The cell reads the image's features, and after them the previous character as a one-hot vector.
_CELL = "attention_cell.rnn.weight_ih"
_ATTENTION = _linear("generator", 1, 1) | {_CELL: Rows(1, 1, 1)}  # sos; eos.

# By the class of the layer, and the key within it. Its comment names the special tokens.
_HEADS: dict[str, dict[str, Rows]] = {
    "CTCHead": _linear("fc", 1, 0) | _linear("fc2", 1, 0),  # The blank.
    "AttentionHead": _ATTENTION,
    "AttentionLSTM": _ATTENTION,
    "CNTHead": _linear("Prediction_visual", 1, 1),
    "SPINAttentionHead": _linear("generator", 2, 0) | {_CELL: Rows(1, 2, 0)},  # sos and eos.
    # NRTR: blank, unknown, start and end; one row that no token has.
    "Transformer": _embedding("embedding.embedding", 4, 1) | _linear("tgt_word_prj", 4, 1),
    # Afterwards unknown, start-or-end, and padding, which is never predicted.
    "ParallelSARDecoder": _embedding("embedding", 0, 3) | _linear("prediction", 0, 2),
    "RobustScannerDecoder": _embedding("hybrid_decoder.embedding", 0, 3)
    | _linear("prediction", 0, 2),
    "SATRNDecoder": _embedding("trg_word_emb", 0, 3) | _linear("classifier", 0, 2),
    # SRN: afterwards sos and eos, and for the input a padding.
    "GSRM": _linear("fc0", 0, 2)
    | _embedding("wrap_encoder0.prepare_decoder.emb0", 0, 3)
    | _embedding("wrap_encoder1.prepare_decoder.emb0", 0, 3),
    "VSFD": _linear("fc1", 0, 2),
    # SEED: afterwards eos, padding and unknown, and for the input a start.
    "DecoderUnit": _embedding("tgt_embedding", 0, 4) | _linear("fc", 0, 3),
    # The end; for the input, afterwards the start and a padding.
    "ParseQHead": _linear("head", 1, 0) | _embedding("text_embed.embedding", 1, 2),
    "ABINetHead": _linear("cls", 1, 0) | _linear("cls_align", 1, 0),  # The end.
    "BCNLanguage": _embedding("proj", 1, 0) | _linear("cls", 1, 0),
    "CPPDHead": _embedding("char_node_embed.embedding", 1, 0) | _linear("edge_fc", 1, 0),
    "MLM_VRM": _linear("Prediction.w_vrm", 1, 0) | _linear("Prediction.w_share", 1, 0),
    "PRENHead": _linear("linear", 3, 0),  # Padding, end and unknown.
}


def rows_in(layers: Sequence[tuple[str, Any]]) -> dict[str, Rows]:
    """Return the rows by key, for layers with their key prefixes. Not every key need exist."""
    heads = _HEADS
    if any(type(layer).__name__ == "ViTSTR" for _, layer in layers):
        heads = heads | {"CTCHead": _linear("fc", 2, 0)}  # It has a start and an end, no blank.
    found = {}
    for prefix, layer in layers:
        # Other projects have classes of these names too.
        classes = (each for each in type(layer).__mro__ if "ppocr" in each.__module__.split("."))
        head = next((heads[each.__name__] for each in classes if each.__name__ in heads), {})
        for name, rows in head.items():
            features = layer.input_size if name == _CELL else 0
            found[prefix + name] = rows._replace(before=features + rows.before)
    return found
