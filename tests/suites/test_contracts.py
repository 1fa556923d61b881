"""Renames each name of each contract, one at a time, in a copy of the real trainer."""

import ast
import types
from pathlib import Path

import pytest
from suite_runs import source_of

from ppckpt.hooks import paddleclas, paddleclas_static, paddledet, paddleocr, paddleseg

OCR = "PPCKPT_PADDLEOCR", "paddleocr"
DETECTION = "PPCKPT_PADDLEDETECTION", "ppdet"
CLAS = "PPCKPT_PADDLECLAS", None
SEG = "PPCKPT_PADDLESEG", "paddleseg"
FUNCTIONS = [
    (OCR, "tools/program.py", "train", paddleocr.TRAIN),
    (OCR, "tools/program.py", "train", paddleocr.STEPS),
    (DETECTION, "ppdet/engine/trainer.py", "Trainer.train", paddledet.TRAIN),
    (DETECTION, "ppdet/engine/callbacks.py", "Checkpointer.on_epoch_end", paddledet.SAVER),
    (SEG, "paddleseg/core/train.py", "train", paddleseg.TRAIN),
    (CLAS, "ppcls/engine/engine.py", "Engine.train", paddleclas.TRAIN),
    (CLAS, "ppcls/engine/train/train.py", "train_epoch", paddleclas.STEPS),
    (CLAS, "ppcls/static/train.py", "main", paddleclas_static.MAIN),
    (CLAS, "ppcls/static/program.py", "run", paddleclas_static.RUN),
]


def renamed(source, old, attribute=False):
    """The syntax tree with one variable, or one attribute, under another name."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for field in ["attr"] if attribute else ["id", "arg"]:
            if not isinstance(node, ast.keyword) and getattr(node, field, None) == old:
                setattr(node, field, "another_name")
        if isinstance(node, ast.Global) and not attribute:
            node.names = ["another_name" if name == old else name for name in node.names]
    return tree


def compiled(tree, file, path):
    """A function's code, and an object with the attributes that its class sets."""
    code = compile(tree, str(file), "exec")
    for name in path.split("."):
        code = next(each for each in code.co_consts if getattr(each, "co_name", None) == name)
    classes = [node for node in tree.body if getattr(node, "name", None) == path.split(".")[0]]
    stored = [n.attr for n in ast.walk(classes[0]) if isinstance(n, ast.Attribute) and is_set(n)]
    return code, types.SimpleNamespace(**dict.fromkeys(stored))


def is_set(node):
    return isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self"


@pytest.mark.parametrize(("suite", "file", "path", "contract"), FUNCTIONS)
def test_each_renamed_name_is_missed(suite, file, path, contract):
    root = source_of(*suite)
    file = next(each for each in (root / file, Path(root.parent, file)) if each.exists())
    source = file.read_text()
    code, owner = compiled(ast.parse(source), file, path)
    assert contract.unmet(code, owner) is None
    assert contract.is_tested(code) or not contract.tested

    names = f"{contract.arguments} {contract.variables} {contract.globals}".split()
    names += [name for name in (*contract.optional, *contract.loops) if name in code.co_varnames]
    cases = [(name, False) for name in names]
    cases += [(name, True) for name in contract.attributes.split()]
    assert cases
    for name, attribute in cases:
        why = contract.unmet(*compiled(renamed(source, name, attribute), file, path))
        assert why and name in why.partition(" has no ")[2], (name, why)
