"""Real language models move between layouts, as their logits and their next losses show.

They need PaddleNLP or PaddleFormers, which `.ci/language-models` installs.
"""

import importlib.util
from operator import methodcaller

import numpy as np
import pytest
from ranks.layouts import ranks_of

LIBRARY = next(filter(importlib.util.find_spec, ["paddleformers", "paddlenlp"]), None)
CASES = {
    "paddlenlp": [
        ("llama", "tensor2"),
        ("llama", "tensor2+v2_2"),
        ("tied llama", "pipeline2"),
        ("tied llama", "pipeline2+tensor2"),
        ("qwen", "tensor2"),
        ("qwen2", "tensor2"),
        ("gpt", "tensor2"),
        ("gpt", "pipeline2"),
        ("qwen2-moe", "tensor2"),
        ("qwen2-moe", "data2"),
        ("deepseek", "v1_2"),
        ("deepseek", "data2"),
    ],
    "paddleformers": [("formers qwen2", "tensor2"), ("formers qwen3", "tensor2")],
}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not LIBRARY, reason="it needs PaddleNLP")]


class Imported:
    """Unpickling it imports the library in the process that forks, and so only once."""

    def __reduce__(self):
        return importlib.import_module, ("ranks.language_models",)


@pytest.fixture(scope="module")
def on(on_ranks):
    return lambda layout, *job: on_ranks(ranks_of(layout), methodcaller(*job), Imported())


@pytest.fixture(scope="module")
def unsplit(on, tmp_path_factory):
    known = {}

    def get(name):
        if name not in known:
            folder = tmp_path_factory.mktemp("unsplit")
            known[name] = folder, on("plain", "unsplit", name, folder)[0]
        return known[name]

    return get


def assert_alike(found, expected, tolerance):
    (logits, losses), (expected_logits, expected_losses) = found, expected
    np.testing.assert_allclose(losses, expected_losses, atol=tolerance, rtol=0)
    if logits is not None and expected_logits is not None:
        np.testing.assert_allclose(logits, expected_logits, atol=10 * tolerance, rtol=0)


@pytest.mark.parametrize(("name", "layout"), CASES.get(LIBRARY, []))
def test_a_model_moves_to_a_layout_and_back(on, unsplit, tmp_path, name, layout):
    (folder, expected), run = unsplit(name), tmp_path / "run"
    results = on(layout, "split", name, layout, folder, run)
    for _, unbroken, resumed, from_unsplit in results:
        assert_alike(unbroken, expected, 1e-4)
        assert_alike(resumed, unbroken, 0)
        assert_alike(from_unsplit, expected, 1e-4)
    assert results[0][0] == []
    assert_alike(on("plain", "moved", name, "plain", run)[0], expected, 1e-4)
    for logits in on("plain", "whole_logits", name, run, tmp_path / "whole.pdparams")[0]:
        np.testing.assert_allclose(logits, expected[0], atol=1e-3, rtol=0)
    if (name, layout) == ("qwen2-moe", "data2"):
        for outcome in on("data4", "moved", name, "data4", run):
            assert_alike(outcome, expected, 1e-4)


@pytest.mark.skipif(LIBRARY != "paddleformers", reason="only PaddleFormers has Qwen3")
def test_norms_that_drift_between_tensor_parallel_ranks_draw_a_warning(on, unsplit, tmp_path):
    folder, _ = unsplit("formers qwen3")
    (warning,) = on("tensor2", "drifting", "formers qwen3", "tensor2", folder, tmp_path)[0]
    assert "q_norm.weight" in warning and "will not be exact" in warning
