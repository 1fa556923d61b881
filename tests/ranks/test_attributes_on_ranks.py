"""Each rank gets back its own Layers' attributes, and another layout finds every stage's."""

import pytest
from ranks.attribute_jobs import restored_marks, save_with_marks

pytestmark = pytest.mark.slow


def test_each_rank_keeps_its_own_attributes(on_ranks, tmp_path):
    on_ranks(2, save_with_marks, "data2", tmp_path)
    assert on_ranks(2, restored_marks, "data2", tmp_path) == [{0}, {1}]
    assert on_ranks(1, restored_marks, "", tmp_path) == [{0}]


def test_a_whole_model_takes_the_attributes_of_every_stage(on_ranks, tmp_path):
    on_ranks(2, save_with_marks, "pipeline2", tmp_path, family="stages")
    assert on_ranks(1, restored_marks, "", tmp_path, family="stages") == [{0, 1}]
