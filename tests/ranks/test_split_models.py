"""Fused weights, experts and replicas keep their meaning, and ranks that cannot meet say so."""

import json
from itertools import chain

import numpy as np
import paddle
import pytest
from ranks import jobs, split_jobs
from ranks.cpu_shims import PADDLE3
from ranks.layouts import ranks_of

import ppckpt

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on(on_ranks):
    return lambda layout, job, *rest, **more: on_ranks(ranks_of(layout), job, layout, *rest, **more)


@pytest.fixture(scope="module")
def fused_runs(on, tmp_path_factory):
    """Runs by how they were saved, each with its next two losses."""
    found = {}
    for name, layout, options in [
        ("whole", "plain", {}),
        ("recorded", "tensor2", {}),
        ("unrecorded", "tensor2", {"declares": False}),
        ("packed", "tensor2+v2_2", {"packs": True}),
    ]:
        run = tmp_path_factory.mktemp(name)
        found[name] = run, on(layout, split_jobs.save_fused, run, **options)[0]
    return found


def version_of(run):
    return json.loads((run / "step-2.manifest.json").read_text())["version"]


@pytest.mark.parametrize("layout", ["plain", "tensor2", "tensor3", "tensor2+v2_2"])
def test_a_fused_weight_moves_to_any_layout(on, fused_runs, layout):
    runs, expected = zip(*fused_runs.values())
    results = on(layout, split_jobs.resume_fused, runs)[0]
    for name, (losses, first_loss, said), unbroken in zip(fused_runs, results, expected):
        tolerance = 0 if layout == "tensor2" and name.endswith("recorded") else 1e-5
        np.testing.assert_allclose([*losses, first_loss], [*unbroken, unbroken[0]], tolerance)
        assert "declare_fused" not in str(said)


def test_only_a_checkpoint_with_interleaved_pieces_has_format_3(fused_runs):
    versions = {name: version_of(run) for name, (run, _) in fused_runs.items()}
    assert versions == {"whole": 1, "recorded": 3, "unrecorded": 1, "packed": 3}


def test_a_reader_needs_no_declaration_and_one_without_any_is_told_of_it(on, fused_runs):
    run, unbroken = fused_runs["recorded"]
    ((losses, _, said),) = on("plain", split_jobs.resume_fused, [run], declares=False)[0]
    np.testing.assert_allclose(losses, unbroken, 1e-5)
    assert "declare_fused" in said[0]


@pytest.mark.parametrize(
    ("parts", "axis"), [(0, -1), ([], -1), ([2, 0.5], -1), ("qkv", -1), (5, -1), (2, 2)]
)
def test_parts_that_do_not_fit_are_refused(parts, axis):
    with pytest.raises(ppckpt.ConfigError):
        ppckpt.declare_fused(paddle.nn.Linear(4, 12), parts, axis=axis)


EXPERTS = [(-number, number) for number in (1, 2, 3, 4)]


def test_experts_are_stored_under_their_number_among_all(on_ranks, tmp_path):
    for ranks in (2, 2, 4, 1):
        assert list(chain(*on_ranks(ranks, split_jobs.with_experts, tmp_path))) == EXPERTS
    weights = ppckpt.open_checkpoint(tmp_path).weights()
    assert [weights[f"experts.{index}.weight"].mean() for index in range(4)] == [-1, -2, -3, -4]


def test_experts_that_an_older_release_stored_end_to_end_resume(on_ranks, tmp_path):
    on_ranks(2, split_jobs.with_experts, tmp_path, no_sync=True, as_older_release=True)
    with pytest.raises(ppckpt.MismatchError, match="a part on each of 2 ranks"):
        ppckpt.open_checkpoint(tmp_path).weights()
    assert list(chain(*on_ranks(2, split_jobs.with_experts, tmp_path, no_sync=True))) == EXPERTS


def test_data_parallel_ranks_that_are_no_replicas_are_never_reduced_in_silence(on, tmp_path):
    first, second = on("data2", split_jobs.with_unlike_replicas, tmp_path)
    assert first[0] == []
    assert first[1][0].startswith("down.bias differs between data-parallel ranks")
    for said in (first, second):
        assert said[2][0].startswith("refused") and "different values of down.bias" in said[2][0]
        assert said[3][0].startswith("refused") and "rank 1 has extra.weight" in said[3][0]
    assert [checkpoint.step for checkpoint in ppckpt.list_checkpoints(tmp_path)] == [0, 1]


def test_the_least_drift_between_tensor_parallel_ranks_draws_a_warning(on, tmp_path):
    said = on("tensor2", split_jobs.with_unlike_replicas, tmp_path)[0]
    assert said[0] == [] and said[1][0].startswith("down.bias differs between tensor-parallel")


@pytest.mark.skipif(not PADDLE3, reason="Paddle 2.6 has no color groups")
def test_a_slot_that_one_rank_holds_whole_is_stored_without_padding(on_ranks, tmp_path):
    on_ranks(2, split_jobs.with_a_color_group_of_one, tmp_path)
    state = on_ranks(1, jobs.plain_state, tmp_path)[0]
    assert state["up.bias's moment1"].shape == state["up.bias"].shape
    assert state["up.bias's moment1"].all()


def test_rank_0_reads_the_ranks_pieces_only_at_the_first_save(on, tmp_path):
    assert on("tensor2+v2_2", split_jobs.count_reads_of_details, tmp_path)[0] == [4, 0, 0]


def test_rank_timeout_holds_in_a_restore(on_ranks, tmp_path):
    assert "waited 3 s" in on_ranks(2, split_jobs.restore_on_one_rank_only, tmp_path)[0]


def test_ranks_meet_before_paddle_has_made_its_store(on_ranks, tmp_path):
    assert on_ranks(2, split_jobs.before_any_store, tmp_path) == [2, 2]


@pytest.mark.parametrize("absent", [0, 1])
def test_with_no_store_a_rank_waits_only_for_rank_timeout(on_ranks, tmp_path, absent):
    message = on_ranks(2, split_jobs.before_any_store, tmp_path, absent)[1 - absent]
    assert f"did not hear from rank {absent}" in message


def test_a_port_that_another_program_has_is_named(on_ranks, tmp_path):
    first, second = on_ranks(2, split_jobs.with_the_port_taken, tmp_path)
    assert "If another program has that port" in first and "did not hear from rank 0" in second
