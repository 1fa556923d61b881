"""Every parallel engine saves with nothing declared, and loads on any other."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from ranks import jobs
from ranks.cpu_shims import PADDLE3
from ranks.forked import DIED
from ranks.layouts import ranks_of
from ranks_launcher import launch

import ppckpt

pytestmark = pytest.mark.slow

FLEET = ["data2", "tensor2", "v1_2", "v2_3", "os2", "os_g3", "p_g_os2"]
FLEET += ["tensor2+data2", "tensor2+v1_2", "v2_2+data2", "tensor2+p_g_os2", "copies2+p_g_os2"]
AUTO = ["auto_tensor3", "auto_data2+auto_tensor2", "auto_width2+auto_tensor2"]
AUTO += ["auto_stage1_2", "auto_stage1_2+auto_tensor2"] * PADDLE3
PIPELINES = ["pipeline2", "pipeline2+data2", "pipeline2+tensor2", "pipeline2+v2_2"]
STAGES = {"family": "stages"}


@pytest.fixture(scope="module")
def on(on_ranks):
    return lambda layout, job, *rest, **more: on_ranks(ranks_of(layout), job, layout, *rest, **more)


@pytest.fixture(scope="module")
def saved(on, tmp_path_factory):
    """A layout's run after two steps, and each rank's losses in the next two."""
    known = {}

    def get(layout, **options):
        key = (layout, *sorted(options.items()))
        if key not in known:
            run = tmp_path_factory.mktemp("run")
            known[key] = run, on(layout, jobs.train_and_save, run, **options)
        return known[key]

    return get


@pytest.fixture(scope="module")
def unwrapped(on_ranks):
    return lambda run, **options: on_ranks(1, jobs.plain_state, run, **options)[0]


def assert_alike(found, expected, tolerance=0.0):
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, atol=tolerance, rtol=0, err_msg=key)


def assert_trains_alike(losses, expected):
    np.testing.assert_allclose(np.mean(losses, 0), np.mean(expected, 0), atol=1e-4)


def arrays_in(value):
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)
    elif isinstance(value, np.ndarray):
        yield value


def values_by_file(run):
    """How many weights' and slots' values each file holds, as plain pickle reads it."""
    files = {file.suffix: pickle.loads(file.read_bytes()) for file in run.glob("*.pd*")}
    return {
        suffix: sum(array.size for array in arrays_in(value.get("shards", value)))
        for suffix, value in files.items()
    }


def trains_as_one_model(layout):
    return PADDLE3 or "auto" not in layout  # Paddle 2.6 computes other gradients on each mesh.


@pytest.mark.parametrize("layout", [*FLEET, *AUTO, *PIPELINES])
def test_a_layout_resumes_exactly_and_takes_the_state_of_another(
    on, saved, unwrapped, tmp_path, layout
):
    family = STAGES if layout in PIPELINES else {}
    background = len(layout) % 2 == 0
    run, losses = saved(layout, background=background, **family)
    other, other_losses = saved("pipeline3" if family else "tensor2+v2_2", seed=2, **family)
    results = on(layout, jobs.resume, [run, other], tmp_path, **family)
    assert [own for own, _ in results] == [(expected, []) for expected in losses]
    assert_alike(unwrapped(tmp_path / other.name, **family), unwrapped(other, **family))
    plain = saved("plain", **family)[0]
    assert sum(values_by_file(run).values()) == sum(values_by_file(plain).values())
    if trains_as_one_model(layout):
        assert_trains_alike([moved[0] for _, moved in results], other_losses)
        assert_alike(unwrapped(run, **family), unwrapped(plain, **family), 1e-4)


@pytest.mark.parametrize(
    ("optimizer", "first", "second"),
    [
        ("Momentum", "v2_2", "p_g_os3"),
        ("Adamax", "tensor2", "v2_3"),
        ("Adagrad", "p_g_os2", "v2_2"),
        ("RMSProp", "v1_2", "tensor3"),
        ("Lamb", "os_g2", "v1_3"),
        ("SGD", "p_g_os2", "tensor2"),
        # Paddle 2.6 cannot train split weights without shard_optimizer, which takes no Adam.
        ("Adam", "auto_tensor2" if PADDLE3 else "auto_data2", "tensor2"),
    ],
)
def test_any_optimizer_moves_between_engines(on, saved, optimizer, first, second):
    run, losses = saved(first, optimizer=optimizer)
    again = on(first, jobs.resume, [run], optimizer=optimizer)
    assert [own[0] for (own,) in again] == losses
    if trains_as_one_model(first):
        moved = on(second, jobs.resume, [run], optimizer=optimizer)
        assert_trains_alike([own[0] for (own,) in moved], losses)


@pytest.mark.parametrize("layout", ["v1_2", "pipeline2"])
def test_a_save_before_the_first_step_resumes(on, saved, layout):
    run, losses = saved(layout, first=0, **STAGES)
    assert on(layout, jobs.resume, [run], **STAGES) == [[(own, [])] for own in losses]


@pytest.mark.parametrize(
    "layout", ["tensor2+v2_2", "os_g2", "p_g_os2", *["auto_stage1_2"] * PADDLE3]
)
def test_master_weights_are_split_and_follow_pretrained_weights(
    on, on_ranks, unwrapped, tmp_path, layout
):
    source, weights = tmp_path / "source", tmp_path / "weights"
    on_ranks(1, jobs.save_with_masters, source)
    on(layout, jobs.resume, [source], tmp_path / "copy", train=False, masters=True)
    expected = unwrapped(source, masters=True)
    assert "up.weight's master" in expected
    assert_alike(unwrapped(tmp_path / "copy/source", masters=True), expected)
    on_ranks(1, jobs.save_plain_weights, weights)
    on(layout, jobs.load_weights_over_masters, source, weights, tmp_path / "tuned")
    tuned = unwrapped(tmp_path / "tuned", masters=True)
    for key, values in ppckpt.open_checkpoint(weights).weights().items():
        np.testing.assert_allclose(tuned[f"{key}'s master"], values, rtol=2**-7)


@pytest.mark.parametrize("layout", ["tensor2+v2_2", "p_g_os2", "pipeline2", "auto_tensor2"])
def test_the_front_door_fine_tunes_whole_weights_and_resumes(on, on_ranks, tmp_path, layout):
    family = STAGES if layout in PIPELINES else {}
    (expected,) = on_ranks(1, jobs.save_plain_weights, tmp_path / "whole", **family)
    for step in (0, 2):
        firsts, losses = zip(*on(layout, jobs.front_door, tmp_path, **family))
        assert set(firsts) == {step}
        if trains_as_one_model(layout):
            assert_trains_alike(losses, [expected[step : step + 2]])


def test_a_job_moves_between_engines_under_the_real_launcher(on, on_ranks, tmp_path):
    (expected,) = on_ranks(1, jobs.save_plain_weights, tmp_path / "whole")
    on("tensor3", jobs.front_door, tmp_path)
    script, logs = Path(__file__).with_name("launched_job.py"), tmp_path / "logs"
    with launch([script, "v2_2", tmp_path], 2, logs, stdout=subprocess.DEVNULL) as launcher:
        assert launcher.wait() == 0, (logs / "workerlog.0").read_text()
    firsts, losses = zip(*(json.loads(file.read_text()) for file in tmp_path.glob("v2_2-*.json")))
    assert firsts == (2, 2)
    assert_trains_alike(losses, [expected[2:]])
    assert ppckpt.open_checkpoint(tmp_path / "run").step == 4


def test_whole_weights_come_out_without_paddle(saved, unwrapped, tmp_path):
    run, whole = saved("tensor2+v2_2", seed=2)[0], tmp_path / "whole.pdparams"
    program = "import sys; sys.modules['paddle'] = None; from ppckpt.cli import main; main()"
    subprocess.run([sys.executable, "-c", program, "convert", run, whole], check=True)
    expected = {key: values for key, values in unwrapped(run).items() if "'" not in key}
    assert_alike(ppckpt.open_checkpoint(run).weights(), expected)
    assert_alike(ppckpt.open_checkpoint(whole).weights(), expected)


def test_plain_data_parallelism_writes_paddles_own_files(saved):
    run = saved("data2", background=False)[0]
    assert values_by_file(run) == values_by_file(saved("plain")[0]) | {".pdrank1": 0}
    assert json.loads((run / "step-2.manifest.json").read_text())["version"] == 1


@pytest.mark.parametrize("layout", ["tensor2+data2", "pipeline2+data2"])
def test_replicas_share_the_writing(saved, layout):
    run = saved(layout, background=False, **STAGES if layout in PIPELINES else {})[0]
    shares = [values_by_file(run)[f".pdrank{rank}"] for rank in range(4)]
    assert shares[:2] == pytest.approx(shares[2:], rel=0.2)  # Rank N + 2 is rank N's replica.


def test_an_interleaved_pipeline_has_the_keys_of_a_plain_one(on, saved, unwrapped, tmp_path):
    run = saved("plain", **STAGES)[0]
    on("pipeline3+interleaved", jobs.resume, [run], tmp_path, train=False, **STAGES)
    assert_alike(unwrapped(tmp_path / run.name, **STAGES), unwrapped(run, **STAGES))


def test_a_pipeline_refuses_a_checkpoint_of_another_model(on, saved):
    run = saved("plain", scaled=True, **STAGES)[0]
    for message in on("pipeline2", jobs.refusal, run, **STAGES):
        assert "shared_layers.ends.scale  only in the file" in message


def test_a_pipeline_with_keys_of_its_own_resumes_strictly(on, tmp_path):
    first, again = (on("pipeline2", jobs.with_keys_of_its_own, tmp_path / "run") for _ in range(2))
    assert again == first
    on("plain", jobs.with_keys_of_its_own, tmp_path / "other", scaled=True)
    for message in on("pipeline2", jobs.with_keys_of_its_own, tmp_path / "other"):
        assert "model.shared_layers.ends.scale" in message


def test_sliced_weights_save_while_they_are_gathered(on_ranks, saved, unwrapped, tmp_path):
    on_ranks(2, jobs.after_gathering_all_weights, tmp_path)
    assert_alike(unwrapped(tmp_path), unwrapped(saved("plain")[0]), 1e-4)


def test_each_rank_may_load_its_own_file_of_pretrained_weights(on_ranks, tmp_path):
    assert on_ranks(2, jobs.load_own_part, tmp_path) == [True, True]


def test_a_stage_keeps_its_own_part_of_a_tied_layer(on, saved):
    options = STAGES | {"scaled": True}
    run, losses = saved("pipeline2", **options)
    assert on("pipeline2", jobs.resume, [run], **options) == [[(own, [])] for own in losses]
    assert_trains_alike(
        [own[0] for (own,) in on("pipeline3", jobs.resume, [run], **options)], losses
    )
    [[(_, said)]] = on("plain", jobs.resume, [run], **options)
    assert any("shared_layers.ends.scale" in message for message in said)


def test_layers_may_lie_on_different_meshes_and_split_unevenly(on_ranks, tmp_path):
    for ranks in (3, 2):
        on_ranks(ranks, jobs.on_two_meshes, tmp_path / "run", ranks == 2)
        weights = ppckpt.open_checkpoint(tmp_path / "run").weights()
        assert [values.ravel().tolist() for values in weights.values()] == [list(range(28))] * 2


@pytest.mark.skipif(not PADDLE3, reason="Paddle 2.6 cannot restore a CPU generator")
def test_dropout_between_split_layers_resumes(on, tmp_path):
    first, again = (on("tensor2", jobs.with_dropout, tmp_path / "run") for _ in range(2))
    assert again == first


def test_a_split_without_an_axis_loads_only_on_its_own_layout(on, tmp_path):
    run = tmp_path / "run"
    first, again = (on("tensor2", jobs.with_an_unplaced_weight, run) for _ in range(2))
    assert again == first
    for layout in ("plain", "tensor2"):
        assert "no split_axis or Shard" in on(layout, jobs.refusal, run)[0]
    with pytest.raises(ppckpt.MismatchError, match="up.weight.*no split_axis or Shard"):
        ppckpt.open_checkpoint(run).weights()


@pytest.mark.skipif(not PADDLE3, reason="Paddle 2.6 fuses buffers only on a GPU")
def test_fused_optimizer_buffers_load_only_on_their_own_layout(on, saved):
    run, losses = saved("v1_2", tensor_fusion=True)
    again = on("v1_2", jobs.resume, [run], tensor_fusion=True)
    assert again == [[(own, [])] for own in losses]
    for layout, source, options in [
        ("plain", run, {}),
        ("v1_3", run, {"tensor_fusion": True}),
        ("v1_2", saved("plain")[0], {"tensor_fusion": True}),
    ]:
        assert "tensor_fusion" in on(layout, jobs.refusal, source, **options)[0]
    assert_alike(*(ppckpt.open_checkpoint(r).weights() for r in (run, saved("plain")[0])), 1e-4)


def test_extras_of_a_split_model_keep_each_ranks_values(on, tmp_path):
    first, again = (on("tensor2", jobs.with_averages, tmp_path / "run") for _ in range(2))
    assert again == first and first[0] != first[1]
    assert ppckpt.open_checkpoint(tmp_path / "run").extras()["twin"]["up.weight"].shape == (10, 36)
    assert (
        "average  holds each rank's own" in on("tensor3", jobs.with_averages, tmp_path / "run")[0]
    )


def test_parts_that_nothing_marks_as_split_are_never_taken_for_the_whole(on, tmp_path, caplog):
    quiet, said = on("tensor2", jobs.with_unmarked_parts, tmp_path)[0]
    assert not quiet and [message.split()[:2] for message in said] == [["shadow", "differs"]]
    ppckpt.open_checkpoint(tmp_path).extras()
    assert "Of arrays in" in caplog.text
    with pytest.raises(ppckpt.MismatchError, match="its own part of arrays"):
        ppckpt.load_pretrained(paddle.nn.Linear(1, 1), tmp_path, extra="arrays")


def test_a_rank_says_whom_it_is_waiting_for(on_ranks, tmp_path):
    assert "still waiting for rank 1" in on_ranks(2, jobs.save_on_one_rank_only, tmp_path)[0][0]


@pytest.mark.parametrize("layout", ["v1_2", "v2_2"])
def test_weights_that_are_gathered_late_come_from_their_owners(
    on, saved, unwrapped, tmp_path, layout
):
    on(layout, jobs.with_gathers_put_off, tmp_path)
    assert_alike(unwrapped(tmp_path), unwrapped(saved("plain")[0]), 1e-4)


def test_declared_shards_may_have_replicas(on_ranks, tmp_path):
    assert on_ranks(4, jobs.by_hand, tmp_path / "run", 2) == [None] * 4
    written = values_by_file(tmp_path / "run")
    assert sum(written.values()) == 3 * 96 + 2
    assert all(written[f".pdrank{rank}"] >= 3 * 24 for rank in range(4))
    assert on_ranks(3, jobs.by_hand, tmp_path / "run", 3) == [True] * 3
    for message in on_ranks(2, jobs.by_hand, tmp_path / "unlike", 1, differ=True):
        assert "no replicas" in message


def test_what_would_lose_state_is_refused_at_the_first_save(on_ranks, tmp_path):
    causes = [
        "UnknownOptimizer",
        "UnknownParallel",
        "UnknownLayer",
        "distributed_optimizer returned",
        "all_ranks",
    ]
    for messages in on_ranks(2, jobs.unsupported, tmp_path):
        assert [cause for cause, text in zip(causes, messages) if cause in text] == causes
    assert not list(tmp_path.rglob("*.pdparams"))


def test_the_inner_optimizer_of_a_group_sharded_model_serves_as_well(on, saved):
    run, losses = saved("os2", background=False)
    assert on("os2", jobs.resume_given_the_inner_optimizer, run) == losses


@pytest.mark.parametrize("dying", [0, 2])
def test_a_rank_that_dies_in_a_save_stops_the_others(on, saved, unwrapped, tmp_path, dying):
    messages = on("v2_3", jobs.die_in_a_save, tmp_path, dying)
    assert messages.pop(dying) == DIED
    assert all(f"rank {dying}" in message.lower() for message in messages)
    ppckpt.open_checkpoint(tmp_path).verify()
    assert_alike(unwrapped(tmp_path), unwrapped(saved("v2_3", background=True)[0]))


def test_a_rank_that_has_gone_is_named_at_once(on_ranks, tmp_path):
    first, _, last = on_ranks(3, jobs.leave_between_saves, tmp_path)
    assert "Rank 1 has stopped" in first and first == last


def test_a_default_socket_timeout_does_no_harm(on_ranks, tmp_path):
    assert DIED not in on_ranks(2, jobs.with_a_default_socket_timeout, tmp_path)


@pytest.mark.skipif(not PADDLE3, reason="Paddle 2.6 has no sharded_state_dict")
@pytest.mark.parametrize("safetensors", [False, True])
def test_paddles_own_flattened_checkpoint_opens_whole(on, saved, unwrapped, tmp_path, safetensors):
    on("tensor2+v2_2", jobs.save_with_paddle, tmp_path, safetensors=safetensors)
    found, expected = ppckpt.open_checkpoint(tmp_path).weights(), unwrapped(saved("plain")[0])
    for key in ("embed.weight", "up.weight", "up.bias", "down.weight", "down.bias"):
        for theirs, ours in (("", ""), (".moment1_0", "'s moment1")):
            (name,) = (name for name in found if name.endswith(key + theirs))
            np.testing.assert_allclose(found[name], expected[key + ours], atol=1e-4)
