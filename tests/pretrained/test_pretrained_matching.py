"""What loads, what is skipped, and what the user is told."""

import hashlib
import logging

import numpy as np
import paddle
import pytest
from formats.foreign_files import assert_same, dump, write_fastreid, write_insightface
from paddle import nn
from pretrained.pretrained_models import Net, holding, randomized, saved, values

import ppckpt
from ppckpt import ConfigError, CorruptCheckpointError, MismatchError, Shard, load_pretrained


@pytest.fixture
def source():
    return randomized(Net())


@pytest.fixture
def path(source, tmp_path):
    return saved(source, tmp_path / "source.pdparams")


def refused(model, *arguments, error=MismatchError, **options):
    """The message of a load that fails and leaves the model alone."""
    before = values(model)
    with pytest.raises(error) as raised:
        load_pretrained(model, *arguments, **options)
    assert_same(values(model), before)
    return str(raised.value)


def test_keys_are_matched_by_name_and_never_by_position(source, tmp_path):
    model = Net()
    backwards = dict(reversed(values(source).items()))
    report = load_pretrained(model, saved(backwards, tmp_path / "w.pdparams"), strict=True)
    assert_same(values(model), values(source))
    assert report.loaded == list(values(model)) and report.share == 1


@pytest.mark.parametrize("prefix", ["Student", "module", "backbone"])
def test_one_prefix_that_fits_is_removed_or_added(source, path, tmp_path, prefix):
    bare, wrapped = Net(), holding(**{prefix: Net()})
    removed = load_pretrained(bare, saved(holding(**{prefix: source}), tmp_path / "w.pdparams"))
    added = load_pretrained(wrapped, path)
    assert_same(values(bare), values(source))
    assert_same(values(wrapped[prefix]), values(source))
    assert f"'{prefix}.' was removed" in str(removed) and f"'{prefix}.' was added" in str(added)
    assert removed.renamed["head.bias"] == f"{prefix}.head.bias"


def test_names_that_repeat_in_inner_blocks_do_not_hide_the_prefix(source, tmp_path):
    outer, model = (
        holding(net=randomized(Net()), block=holding(net=randomized(Net()))) for _ in "ab"
    )
    load_pretrained(model, saved(holding(module=outer), tmp_path / "w.pdparams"), strict=True)
    assert_same(values(model), values(outer))


def test_a_student_and_a_teacher_need_a_choice_and_the_error_shows_it(source, tmp_path):
    path = saved(holding(Teacher=Net(), Student=source), tmp_path / "w.pdparams")
    assert r"rename={r'^Student\.': ''}" in refused(Net(), path)
    for choice in ({"rename": {r"^Student\.": ""}}, {"ignore": "^Teacher"}):
        model = Net()
        load_pretrained(model, path, **choice)
        assert_same(values(model), values(source))


def test_each_source_goes_into_its_own_sub_layer(source, path, tmp_path):
    model, teacher = holding(Teacher=Net(), Student=Net()), randomized(Net())
    assert "into='Student'" in refused(model, path)
    paths = [saved(teacher, tmp_path / "teacher.pdparams"), path]
    load_pretrained(model, paths, into=["Teacher", "Student"], strict=True)
    assert_same(values(model), values(holding(Teacher=teacher, Student=source)))
    assert "Teacher, Student" in refused(model, path, into="student", error=ConfigError)


def test_into_takes_its_part_of_a_whole_model_and_leaves_the_rest(source, path):
    model = Net()
    expected = values(model) | {key: v for key, v in values(source).items() if "square" in key}
    assert load_pretrained(model, path, into="square").missing == []
    assert_same(values(model), expected)


def test_a_file_from_which_nothing_loads_is_an_error(path, tmp_path):
    assert "'conv.weight'" in refused(holding(other=nn.Embedding(4, 4)), path)
    assert "no tensors" in refused(Net(), saved({}, tmp_path / "empty.pdparams"))
    assert "ignore" in refused(Net(), path, ignore=[".*"])
    assert "empty is" in refused(Net(), [path, tmp_path / "empty.pdparams"])


def test_a_published_file_with_no_tensors_is_an_error(samples):
    assert "no tensors" in refused(Net(), samples / "public" / "paddlerec" / "rec")


def test_a_head_of_another_size_is_skipped_and_named_once(tmp_path, caplog):
    source, model = randomized(Net(6625)), Net(18)
    path, head = saved(source, tmp_path / "w.pdparams"), values(model)["head.weight"]
    assert "[4, 6625] in the file, [4, 18] in the model" in refused(model, path, strict=True)
    report = load_pretrained(model, path)
    assert list(report.mismatched) == ["head.weight", "head.bias"] and not report.missing
    np.testing.assert_array_equal(model.head.weight, head)
    np.testing.assert_array_equal(model.square.bias, source.square.bias)
    (record,) = caplog.records
    assert "head.weight [4, 6625] in the file, [4, 18] in the model" in record.getMessage()


def test_a_few_matches_give_one_short_summary_with_the_share(tmp_path, caplog):
    model = holding(body=nn.Sequential(*(nn.Linear(2, 2, bias_attr=False) for _ in range(100))))
    caplog.set_level(logging.INFO, "ppckpt")
    report = load_pretrained(model, saved(dict(list(values(model).items())[:5]), tmp_path / "w"))
    assert (len(report.loaded), len(report.missing), report.share) == (5, 95, 0.05)
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "5% of" in record.getMessage() and "missing (95): body.* (95)" in record.getMessage()


def test_strict_refuses_each_kind_of_gap_unless_it_is_ignored(source, tmp_path):
    state = values(source)
    state["extra.weight"] = state.pop("head.bias")
    path = saved(state, tmp_path / "w.pdparams")
    assert "unexpected (1): extra.weight" in refused(Net(), path, strict=True, ignore="head")
    assert "missing (1): head.bias" in refused(Net(), path, strict=True, ignore="extra")
    model = Net()
    head = model.head.weight.numpy()
    report = load_pretrained(model, path, strict=True, ignore=["head", "extra"])
    assert report.ignored == ["head.weight", "head.bias", "extra.weight"]
    np.testing.assert_array_equal(model.head.weight, head)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_floats_are_cast_and_reported(source, tmp_path, dtype):
    state, model = {k: v.astype(dtype) for k, v in source.state_dict().items()}, Net()
    report = load_pretrained(model, saved(state, tmp_path / "w.pdparams"), strict=True)
    assert_same(values(model), {k: v.astype("float32").numpy() for k, v in state.items()})
    assert report.cast["head.bias"] == (dtype, "float32") and f"from {dtype}" in str(report)


def test_a_cast_that_overflows_is_an_error(source, tmp_path):
    state = values(source) | {"head.bias": np.full(3, 1e300)}
    assert "head.bias" in refused(Net(), saved(state, tmp_path / "w.pdparams"))


def test_quantised_weights_are_not_taken_for_floats(source, tmp_path):
    state = values(source) | {"head.weight": np.ones((4, 3), "int8")}
    report = load_pretrained(Net(), saved(state, tmp_path / "w.pdparams"))
    assert report.mismatched == {"head.weight": ("int8", "float32")}


def test_later_sources_win_and_close_the_gaps_of_earlier_ones(source, path, tmp_path):
    head = {"head.weight": np.ones((4, 5), "float32"), "head.bias": np.ones(5, "float32")}
    later, model = head | {"conv.bias": np.ones(4, "float32")}, Net(5)
    load_pretrained(model, [path, saved(later, tmp_path / "later")], strict=True)
    assert_same(values(model), values(source) | later)


def test_a_flipped_bit_in_the_last_source_leaves_the_model_alone(source, path, tmp_path):
    ppckpt.save_model(source, None, tmp_path / "run")
    file = tmp_path / "run" / "latest.pdparams"
    data = bytearray(file.read_bytes())
    data[data.index(source.head.bias.numpy().tobytes())] ^= 1
    file.write_bytes(data)
    assert "checksum" in refused(Net(), [path, file], error=CorruptCheckpointError)


def test_tied_weights_load_from_either_key_but_must_agree(tmp_path):
    shared = nn.Linear(2, 2, bias_attr=False)
    model, ones = holding(a=holding(x=shared), b=holding(x=shared)), np.ones((2, 2), "float32")
    report = load_pretrained(model, saved({"b.x.weight": ones}, tmp_path / "one"), strict=True)
    assert report.share == 1 and (shared.weight == 1).all()
    path = saved({"a.x.weight": 2 * ones, "b.x.weight": 3 * ones}, tmp_path / "two")
    assert "tied" in refused(model, path)
    load_pretrained(model, path, ignore="^b")
    assert (shared.weight == 2).all()


def test_a_lazily_built_model_gets_its_values(source, path):
    with paddle.LazyGuard():
        model = Net()
    load_pretrained(model, path, strict=True)
    assert_same(values(model), values(source))


def test_a_rename_that_merges_two_keys_is_an_error(path):
    assert "both" in refused(Net(), path, rename={"square": "head"})


def test_a_pattern_that_meets_no_key_is_a_warning(path, caplog):
    load_pretrained(Net(), path, ignore=["haed"], rename={"^modul": ""})
    assert "'haed' matches no key" in caplog.text and "'^modul' matches no key" in caplog.text


def test_names_from_a_file_cannot_steer_the_terminal(source, tmp_path):
    path = dump(tmp_path / "w", values(source) | {"\x1b[2J": np.ones(1)})
    assert "\x1b" not in str(load_pretrained(Net(), path)) + refused(Net(), path, strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"ignore": ["("]},
        {"ignore": [3]},
        {"rename": ["a"]},
        {"rename": {"a": r"\9"}},
        {"into": ["a", "b"]},
        {"by_name": "yes"},
        {"framework": "jax"},
        {"sha256": "abc"},
        {"shards": {"nothing": Shard(0, 0, 4)}},
        {"shards": {"head.bias": Shard(0, 2, 4)}},
    ],
)
def test_a_wrong_argument_is_a_config_error(path, options):
    assert refused(Net(), path, error=ConfigError, **options)


def test_a_checksum_also_guards_a_local_file(path):
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert load_pretrained(Net(), path.with_suffix(""), sha256=digest).share == 1
    assert digest in refused(Net(), path, sha256="0" * 64, error=CorruptCheckpointError)


@pytest.mark.parametrize("counts", [[10], [5, 5], [3, 3, 3, 1]])
def test_other_peoples_shards_load_onto_any_number_of_ranks(tmp_path, counts):
    weight = np.arange(40, dtype="float32").reshape(4, 10)
    write_insightface(tmp_path / "arcface", weight, [4, 4, 2])
    (tmp_path / "reid").mkdir()
    write_fastreid(tmp_path / "reid", weight.T.copy(), [4, 3, 3], 0)
    for rank, count in enumerate(counts):
        offset = sum(counts[:rank])
        arcface = nn.Linear(4, count, bias_attr=False)
        arcface.weight.name = f"dist@fc@rank@{rank:05d}.w"
        load_pretrained(arcface, tmp_path / "arcface", shards={"weight": Shard(1, offset, 10)})
        np.testing.assert_array_equal(arcface.weight, weight[:, offset : offset + count])
        reid = nn.Embedding(count, 4)
        load_pretrained(reid, tmp_path / "reid", shards={"weight": Shard(0, offset, 10)})
        np.testing.assert_array_equal(reid.weight, weight.T[offset : offset + count])


def test_a_sharded_head_among_the_extras_does_not_stop_pretrained_weights(source, path):
    model, others = Net(), {"extras": {"fc": nn.Linear(2, 3)}}
    config = {"pretrained_model": str(path), "pretrained_strict": True}
    with pytest.raises(ConfigError, match="cf.weight"):
        ppckpt.init_model(config, model, shards={"cf.weight": Shard(1, 0, 3)}, **others)
    ppckpt.init_model(config, model, shards={"fc.weight": Shard(1, 0, 3)}, **others)
    assert_same(values(model), values(source))


def test_global_sets_ignore_rename_into_and_strict(source, tmp_path):
    path = saved({f"old_{key}": value for key, value in values(source).items()}, tmp_path / "w")
    model = holding(a=Net(5), b=Net(5))
    section = {
        "pretrained_model": str(path),
        "pretrained_into": "b",
        "rename_params": {"^old_": ""},
        "pretrained_strict": True,
    }
    with pytest.raises(MismatchError, match="b.head.weight"):
        ppckpt.init_model({"Global": section}, model)
    assert ppckpt.init_model({"Global": {**section, "ignore_params": ["head"]}}, model) == {}
    np.testing.assert_array_equal(model["b"].square.weight, source.square.weight)
