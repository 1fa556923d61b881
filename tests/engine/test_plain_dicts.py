"""A plain dict among the extras: what the loop changes in place is restored in place."""

import weakref
from collections import Counter, defaultdict, deque

import numpy as np
import paddle
import pytest
from rigs import Rig

from ppckpt import Checkpointer, Loop, MismatchError, SaveError, init_model, save_model


class Meters:
    """Values that the loop reaches by names of its own, and never through the dict."""

    def __init__(self):
        self.losses, self.seen, self.recent = [], set(), deque(maxlen=2)
        self.sums, self.counts = np.zeros(2), Counter()
        self.inner, self.in_tuple, self.tensor = [], [], paddle.zeros([1])
        self.log = {
            "flat": {"losses": self.losses, "seen": self.seen, "recent": self.recent},
            "sums": self.sums,
            "nested": [self.inner, (self.in_tuple, self.counts), self.tensor],
        }

    def add(self, number):
        for each in (self.losses, self.recent, self.inner, self.in_tuple):
            each.append(number)
        self.seen.add(number)
        self.sums += number
        self.counts["steps"] += 1
        self.tensor.add_(paddle.ones([1]))
        return self

    def values(self):
        lists = (self.losses, self.recent, self.inner, self.in_tuple, self.seen, self.sums)
        return [*map(list, lists), dict(self.counts), self.tensor.tolist()]


def through_functions(directory, extras, work):
    rig = Rig()
    config = {"save_model_dir": directory, "auto_resume": True}
    step = init_model(config, *rig.parts, extras=extras).get("global_step", 0)
    work()
    save_model(*rig.parts, directory, extras=extras, global_step=step + 1)


def through_a_checkpointer(directory, extras, work):
    with Checkpointer(directory, *Rig().parts, extras=extras) as checkpointer:
        resumed = checkpointer.restore()
        work()
        checkpointer.save_async(step=resumed.step + 1 if resumed else 1)


def through_a_loop(directory, extras, work):
    with Loop({"save_model_dir": directory}, *Rig().parts, extras=extras) as loop:
        for _ in loop.epochs(loop.step + 1):
            for _ in loop.batches([0]):
                work()


@pytest.fixture(params=[through_functions, through_a_checkpointer, through_a_loop])
def job(request, tmp_path):
    """Resume if there is a checkpoint, do one step of work, and save."""
    return lambda extras, work: request.param(tmp_path, extras, work)


def test_second_names_go_on_through_two_resumes(job, caplog):
    for number in (1, 2, 3):
        meters = Meters()
        job({"log": meters.log}, lambda meters=meters, number=number: meters.add(number))
    assert meters.values() == Meters().add(1).add(2).add(3).values()
    assert meters.log["flat"]["losses"] is meters.losses
    assert "in place" not in caplog.text


def test_what_the_loop_has_replaced_is_not_written_into(job):
    for _ in range(3):
        files, points = ["a", "b", "c", "d"], np.ones(2)
        state = {"left": files, "centre": points}

        def work(state=state):
            state.update(left=state["left"][1:], centre=state["centre"] * 2)

        job({"state": state}, work)
        assert (files, points.tolist()) == (["a", "b", "c", "d"], [1, 1])
    assert (state["left"], state["centre"].tolist()) == (["d"], [8, 8])


ENTRIES = {
    "dict": lambda number: {0: number},
    "tensor": lambda number: paddle.full([1], number),
    "array": lambda number: np.full([1], number),
    "list": lambda number: [number],
}


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
def test_a_table_that_the_loop_picks_from_is_left_alone(job, entry):
    for _ in range(3):
        table = [entry(number) for number in range(4)]
        state = {"stage": table[0]}
        job({"s": state}, lambda s=state, t=table: s.update(stage=t[int(s["stage"][0]) + 1]))
        assert [int(each[0]) for each in table] == [0, 1, 2, 3]
    assert state["stage"] is table[3]


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
def test_a_rollback_leaves_such_a_table_alone(tmp_path, entry):
    table = [entry(number) for number in range(3)]
    state = {"stage": table[0]}
    with Checkpointer(tmp_path, *Rig().parts, extras={"s": state}) as checkpointer:
        state.update(stage=table[1], added=table[1])
        checkpointer.save(step=1)
        state.update(stage=table[2], added=table[2])
        checkpointer.restore()
    assert [int(each[0]) for each in (*table, *state.values())] == [0, 1, 2, 1, 1]


def test_an_average_that_began_as_a_view_of_a_weight_has_its_own_values(tmp_path):
    for step in (1, 2):
        rig = Rig()
        average = {"bias": rig.net.head.bias.detach()}
        with Checkpointer(tmp_path, *rig.parts, extras={"average": average}) as checkpointer:
            checkpointer.restore()
            average["bias"] = average["bias"] + 1
            checkpointer.save(step=step)
    assert np.allclose((average["bias"] - rig.net.head.bias).numpy(), 2)


def test_new_views_of_the_same_tensors_are_restored_in_place(tmp_path):
    for step in (1, 2):
        rig, total = Rig(), paddle.zeros([1])
        config = {"save_model_dir": tmp_path, "auto_resume": True}
        init_model(config, *rig.parts, extras={"sums": {"total": total.detach()}})
        total.add_(paddle.ones([1]))
        save_model(*rig.parts, tmp_path, extras={"sums": {"total": total.detach()}})
        assert total.item() == step


def test_a_defaultdict_that_cannot_be_saved_names_the_factories_that_can(tmp_path):
    with pytest.raises(SaveError, match="factory must be one of .*list"):
        save_model(*Rig().parts, tmp_path, extras={"log": {"counts": defaultdict(Counter)}})


@pytest.mark.parametrize("zeros", [np.zeros, paddle.zeros])
def test_keys_that_start_with_one_object_get_their_own_values(job, zeros):
    for _ in range(2):
        sums = dict.fromkeys(["a", "unused", "b"], zeros([1]))
        job({"sums": sums}, lambda sums=sums: sums.update(a=sums["a"] + 1, b=sums["b"] + 5))
    assert [value.item() for value in sums.values()] == [2, 0, 10]


def test_a_key_that_is_a_parameters_name_follows_the_parameter(tmp_path):
    for expected in ([1], [1, 1]):
        rig, norms = Rig(), []
        extras = {"norms": {rig.net.head.bias.name: norms}}
        with Checkpointer(tmp_path, *rig.parts, extras=extras) as checkpointer:
            checkpointer.restore()
            norms.append(1)
            checkpointer.save(step=len(expected))
        assert norms == expected


def test_a_value_that_is_added_before_the_restore_is_an_original(tmp_path):
    for expected in ([1], [1, 1]):
        log = {}
        with Checkpointer(tmp_path, *Rig().parts, extras={"log": log}) as checkpointer:
            log["losses"] = losses = []
            checkpointer.restore()
            losses.append(1)
            checkpointer.save(step=len(expected))
        assert losses == expected


def test_a_rollback_reuses_a_tensor_that_the_loop_added(tmp_path):
    log = {"inner": {}}
    with Checkpointer(tmp_path, *Rig().parts, extras={"log": log}) as checkpointer:
        log["inner"]["sum"] = total = paddle.ones([1])
        checkpointer.save(step=1)
        total.add_(total)
        checkpointer.restore()
    assert log["inner"]["sum"] is total and total.item() == 1


def test_the_keys_come_back_in_the_saved_order(job):
    for _ in range(2):
        turns = dict.fromkeys("abc", 0)

        def work(turns=turns):
            first = next(iter(turns))
            turns[first] = turns.pop(first) + 1

        job({"turns": turns}, work)
    assert list(turns.items()) == [("c", 0), ("a", 1), ("b", 1)]


def test_going_back_inside_a_job_restores_in_place(tmp_path):
    meters = Meters()
    with Checkpointer(tmp_path, *Rig().parts, extras={"log": meters.log}) as checkpointer:
        meters.add(1)
        checkpointer.save(step=1)
        meters.add(2)
        checkpointer.restore()
    assert meters.values() == Meters().add(1).values()


def test_a_refused_resume_leaves_the_second_names_as_they_were(tmp_path):
    class Refusing:
        def state_dict(self):
            return {}

        def set_state_dict(self, state):
            raise ValueError("not mine")

    saved, meters = Meters(), Meters().add(7)
    through_functions(tmp_path, {"log": saved.log, "z": Refusing()}, lambda: saved.add(1))
    with pytest.raises(MismatchError, match="not mine"):
        through_functions(tmp_path, {"log": meters.log, "z": Refusing()}, list)
    assert meters.values() == Meters().add(7).values()
    assert meters.log["flat"]["losses"] is meters.losses


def test_a_checkpoint_without_the_record_assigns_and_warns(tmp_path, caplog):
    save_model(*Rig().parts, tmp_path, extras={"log": {"losses": [1], "count": 1}})
    log = {"losses": [], "count": 0}
    init_model({"checkpoints": tmp_path}, *Rig().parts, extras={"log": log})
    assert log == {"losses": [1], "count": 1}
    assert "whether the loop changes log['losses'] in place" in caplog.text


@pytest.mark.parametrize("zeros", [np.zeros, paddle.zeros])
def test_a_value_that_the_loop_replaces_is_freed(tmp_path, zeros):
    average = {"weight": zeros([2])}
    first = weakref.ref(average["weight"])
    with Checkpointer(tmp_path, *Rig().parts, extras={"average": average}):
        average["weight"] = zeros([2])
        assert first() is None


def add_one(value):
    if isinstance(value, dict | list):
        value[0] += 1
    elif isinstance(value, np.ndarray):
        value += 1
    else:
        value.add_(paddle.ones_like(value))


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
def test_one_object_that_the_loop_put_in_several_places_stays_one(job, entry):
    for _ in range(3):
        log, other = {}, {}

        def work(log=log, other=other):
            if not log:
                log.update(current=entry(0), alike=entry(1))
                log["history"] = [("first", log["current"])]
                other["last"] = log["current"]
            add_one(log["current"])

        job({"log": log, "other": other}, work)
    found = [log["current"], log["history"][0][1], other["last"], log["alike"]]
    assert [int(each[0]) for each in found] == [3, 3, 3, 1]


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
def test_a_key_that_the_loop_pointed_at_an_original_points_at_it_again(job, entry):
    for _ in range(3):
        total = entry(0)
        log = {"current": None, "phases": {"train": total}}

        def work(log=log):
            if log["current"] is None:
                log["current"] = log["phases"]["train"]
            add_one(log["current"])

        job({"log": log}, work)
    assert int(total[0]) == 3
    assert log["current"] is log["phases"]["train"] is total


def test_a_rollback_joins_and_parts_keys_as_they_were_at_the_save(tmp_path):
    log = {}
    with Checkpointer(tmp_path, *Rig().parts, extras={"log": log}) as checkpointer:
        log["a"] = log["b"] = [1]
        log["c"] = [2]
        checkpointer.save(step=1)
        log["b"] = log["c"]
        checkpointer.restore()
    log["a"].append(3)
    assert log == {"a": [1, 3], "b": [1, 3], "c": [2]}


def test_a_shared_object_is_left_out_of_a_dict_that_is_not_restored(tmp_path):
    first, second = {}, {}

    def share():
        first["x"] = second["y"] = second["z"] = [1]

    through_a_checkpointer(tmp_path, {"first": first, "second": second}, share)
    resumed = {}
    through_a_checkpointer(tmp_path, {"second": resumed}, lambda: resumed["y"].append(2))
    assert resumed == {"y": [1, 2], "z": [1, 2]}
