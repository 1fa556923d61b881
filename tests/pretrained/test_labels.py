"""Fine-tuning on another dictionary or label list."""

import codecs
import shutil

import numpy as np
import paddle
import pytest
from cli.command_line import run
from formats.foreign_files import assert_same, write_torch
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from pretrained.pretrained_models import Matmul, Net, holding, randomized, saved, values

import ppckpt
from ppckpt import ConfigError, MismatchError, Shard, load_pretrained
from ppckpt.load.labels import has_other_labels
from ppckpt.weights.labels import read_dictionary, read_labels

ANIMALS = ["cat", "dog", "sea lion"]


def check_rows(model, source, fresh, old, new, head="head"):
    """Each label has the source's weights if that had it, and otherwise its own."""
    now, before = values(model), values(source)
    for key in (f"{head}.weight", f"{head}.bias"):
        for place, label in enumerate(new):
            wanted = before[key][..., old.index(label)] if label in old else fresh[key][..., place]
            assert now[key][..., place].tolist() == wanted.tolist(), (key, label)
    rest = [key for key in now if not key.startswith(head)]
    assert_same({key: now[key] for key in rest}, {key: before[key] for key in rest})


WORDS = st.lists(
    st.sampled_from(["ant", "bee", "cat", "dog", "eel", "fox"]), min_size=1, unique=True
)


@settings(max_examples=40)
@given(old=WORDS, new=WORDS)
def test_each_label_keeps_its_rows_whatever_the_hidden_size(old, new):
    source, model = randomized(Net(len(old))), randomized(Net(len(new)))
    fresh = values(model)
    report = load_pretrained(
        model, source.state_dict(), labels=new, pretrained_labels=old, strict=True
    )
    check_rows(model, source, fresh, old, new)
    assert report.new_labels == [label for label in new if label not in old]
    assert report.relabelled == ([] if old == new else ["head.weight", "head.bias"])
    total = sum(int(np.prod(each.shape)) for each in model.parameters())
    fresh_values = len(report.new_labels) * (model.head.weight.shape[0] + 1)
    assert report.share == pytest.approx(1 - fresh_values / total)


def test_a_hidden_layer_as_wide_as_the_head_stays_with_a_warning(caplog):
    load_pretrained(Net(4), Net(4).state_dict(), labels=[*"abcd"], pretrained_labels=[*"dcba"])
    assert "taken for the head, and not square.weight" in caplog.text


@pytest.mark.parametrize("new", [["dog", "sea lion", "cat"], ["sea lion", "cat"]])
def test_embeddings_and_every_head_move(new):
    def build(count):
        parts = (holding(table=nn.Embedding(count, 5), head=nn.Linear(5, count)) for _ in range(2))
        return randomized(nn.LayerList(list(parts)))

    source, model = build(3), build(len(new))
    load_pretrained(model, source.state_dict(), labels=new, pretrained_labels=ANIMALS)
    for ours, theirs in zip(model, source):
        for place, label in enumerate(new):
            scores = ours(paddle.to_tensor([place])).numpy()[0]
            expected = theirs(paddle.to_tensor([ANIMALS.index(label)])).numpy()[0]
            np.testing.assert_allclose(scores, expected[list(map(ANIMALS.index, new))], rtol=1e-6)


def test_a_checkpoint_records_its_labels_in_the_file_of_weights(tmp_path):
    source, new = randomized(Net()), ["eel", "dog", "cat", "fox", "ant"]
    with ppckpt.Checkpointer(tmp_path / "run", source, labels=ANIMALS) as checkpointer:
        checkpointer.save("latest", step=1)
    shutil.copy(tmp_path / "run" / "latest.pdparams", tmp_path / "copied.pdparams")
    run("convert", tmp_path / "run", tmp_path / "converted.safetensors")
    for name in ("run", "copied.pdparams", "converted.safetensors"):
        model = randomized(Net(5))
        fresh = values(model)
        load_pretrained(model, tmp_path / name, labels=new, strict=True)
        check_rows(model, source, fresh, ANIMALS, new)
        assert has_other_labels(tmp_path / name, new)
        assert not has_other_labels(tmp_path / name, ANIMALS)


def test_a_config_names_both_lists_and_the_next_job_needs_only_its_own(tmp_path):
    source, model, last = (randomized(Net()) for _ in range(3))
    (tmp_path / "old.txt").write_text("\n".join(ANIMALS))
    new, fresh = ["dog", "none", "cat"], values(model)
    config = {"pretrained_model": str(saved(source, tmp_path / "w.pdparams")), "labels": new}
    ppckpt.init_model({"Global": config | {"pretrained_labels": tmp_path / "old.txt"}}, model)
    check_rows(model, source, fresh, ANIMALS, new)
    ppckpt.save_model(model, None, tmp_path / "run")
    config = {"pretrained_model": tmp_path / "run", "labels": sorted(new)}
    ppckpt.init_model({"Global": config}, last)
    check_rows(last, model, None, new, sorted(new))


def test_a_resume_with_another_order_draws_a_warning(tmp_path, caplog):
    with ppckpt.Checkpointer(tmp_path, Net(), labels=ANIMALS) as checkpointer:
        checkpointer.save("latest", step=1)
    ppckpt.init_model({"checkpoints": tmp_path, "labels": ANIMALS}, Net())
    assert "other labels" not in caplog.text
    ppckpt.init_model({"checkpoints": tmp_path, "labels": ANIMALS[::-1]}, Net())
    assert "the order differs: label 0 was 'cat', and is now 'sea lion'" in caplog.text


def test_rows_move_in_pytorchs_half_precision_head(tmp_path):
    weight = np.arange(6, dtype="float16").reshape(3, 2)
    model = nn.Linear(2, 2, bias_attr=False)
    path = write_torch(tmp_path / "w", {"weight": weight})
    report = load_pretrained(model, path, labels=["sea lion", "cat"], pretrained_labels=ANIMALS)
    assert model.weight.numpy().tolist() == [[4, 0], [5, 1]]
    assert report.cast == {"weight": ("float16", "float32")}


def test_a_shard_of_the_head_takes_its_own_labels():
    source, model = randomized(nn.Linear(2, 3, bias_attr=False)), nn.Linear(2, 2, bias_attr=False)
    fresh = model.weight.numpy()
    lists = {"labels": ["dog", "ant", "eel", "cat"], "pretrained_labels": ANIMALS}
    load_pretrained(model, source.state_dict(), shards={"weight": Shard(1, 2, 4)}, **lists)
    assert model.weight.numpy().T.tolist() == [fresh[:, 0].tolist(), source.weight[:, 0].tolist()]


@pytest.mark.parametrize("old", ["abc", "abc "])
def test_an_unknown_head_with_one_more_row_is_taken_for_ctc_with_a_warning(old, caplog):
    source, model = randomized(Net(len(old) + 1)), randomized(Net(6))
    fresh = values(model)
    load_pretrained(model, source.state_dict(), labels=[*"cxya "], pretrained_labels=[*"abc"])
    check_rows(model, source, fresh, ["blank", *old], ["blank", *"cxya "])
    assert "taken to be CTC's blank" in caplog.text


def test_lists_that_fit_no_head_move_nothing_and_say_so(caplog):
    source, model = Net(5), Net(6)
    lists = {"labels": ["dog", "cat"], "pretrained_labels": ANIMALS}
    assert list(load_pretrained(model, source.state_dict(), **lists).mismatched)
    assert "no head has 3 rows in the file and 2 in the model" in caplog.text


def test_an_ignored_head_draws_no_warning(caplog):
    lists = {"labels": ["dog", "cat"], "pretrained_labels": ANIMALS}
    load_pretrained(Net(2), Net(3).state_dict(), ignore="^head", **lists)
    assert "WARNING" not in caplog.text


def test_a_layer_of_an_unknown_kind_moves_only_as_the_last(caplog):
    source, model = (holding(table=Matmul(5, 3), head=Matmul(6, 3)) for _ in range(2))
    load_pretrained(model, source.state_dict(), labels=ANIMALS[::-1], pretrained_labels=ANIMALS)
    assert_same(
        values(model), values(source) | {"head.weight": source.head.weight.numpy()[:, ::-1]}
    )
    assert "loaded as they are: table.weight" in caplog.text


def test_weights_with_no_record_point_to_the_option():
    report = load_pretrained(Net(2), Net(3).state_dict(), labels=["a", "b"])
    assert "Global.pretrained_labels" in str(report) and len(report.mismatched) == 2


def test_a_label_that_is_listed_twice_keeps_both_rows():
    source, model = randomized(Net(3)), Net(3)
    lists = {"pretrained_labels": ["crane", "dog", "crane"], "labels": ["dog", "crane", "crane"]}
    load_pretrained(model, source.state_dict(), **lists)
    assert model.head.bias.numpy().tolist() == source.head.bias.numpy()[[1, 0, 2]].tolist()


class CTCHead(nn.Layer):
    """With the name, the module and the keys of PaddleOCR's."""

    __module__ = "ppocr.modeling.heads.rec_ctc_head"

    def __init__(self, characters):
        super().__init__()
        self.fc = nn.Linear(4, 1 + len(characters))


@pytest.mark.parametrize("old", ["abc", "abc "])
@pytest.mark.parametrize("new", ["cba", "bxa ", "ab "])
def test_paddleocrs_blank_and_space_need_not_be_listed(old, new, caplog):
    source, model = randomized(CTCHead(old)), randomized(CTCHead(new))
    fresh = values(model)
    lists = {"labels": [*new.strip()], "pretrained_labels": [*old.strip()]}
    load_pretrained(model, source.state_dict(), strict=True, **lists)
    check_rows(model, source, fresh, ["blank", *old], ["blank", *new], "fc")
    assert "WARNING" not in caplog.text


def test_empty_lines_after_a_dictionary_do_no_harm(tmp_path):
    source, model = randomized(CTCHead("abc")), CTCHead("cab")
    (tmp_path / "old.txt").write_text("a\nb\nc\n\n\n")
    load_pretrained(
        model, source.state_dict(), labels=[*"cab"], pretrained_labels=tmp_path / "old.txt"
    )
    check_rows(model, source, None, ["blank", *"abc"], ["blank", *"cab"], "fc")


def test_accents_match_however_they_are_encoded(tmp_path):
    (tmp_path / "labels.txt").write_text("cafe\u0301\ntea", "utf-8")
    assert read_labels(tmp_path / "labels.txt") == ("caf\u00e9", "tea")


def test_the_wrong_dictionary_for_a_known_head_is_refused():
    source, model = CTCHead("abcde"), CTCHead("ab")
    before = values(model)
    with pytest.raises(MismatchError, match="has 5 characters, not 3"):
        load_pretrained(model, source.state_dict(), labels=[*"ab"], pretrained_labels=[*"abc"])
    assert_same(values(model), before)


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("ends_with_newline", [True, False])
def test_a_dictionary_is_read_however_it_was_saved(tmp_path, start, newline, ends_with_newline):
    characters = ("中", " ", "\u3000", "", "\x85", "\u2028", "#", "0", "é")
    text = newline.join(characters) + newline * ends_with_newline
    (tmp_path / "keys.txt").write_bytes(start + text.encode())
    assert read_labels(tmp_path / "keys.txt") == characters
    assert read_dictionary(tmp_path / "keys.txt", space=True) == (*characters, " ")


@pytest.mark.parametrize(
    "text",
    [
        "cat\ndog \nsea\u00a0lion\n\n  \n",
        "0 cat\n1 dog\n2 sea lion\n",
        "2\tsea lion\r\n\r\n0\tcat\r\n1\tdog",
        "0,cat\n1,dog\n2,sea lion",
        "0: cat\n1: dog\n2: sea lion",
    ],
)
def test_a_label_list_may_be_numbered(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    lists = {"labels": ANIMALS[::-1], "pretrained_labels": tmp_path / "labels.txt"}
    source, model = randomized(Net()), Net()
    load_pretrained(model, source.state_dict(), **lists)
    check_rows(model, source, None, ANIMALS, ANIMALS[::-1])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("猫\n狗".encode("gbk"), "not UTF-8"),
        ("cat\ndog".encode("utf-16"), "not UTF-8"),
        (b"\n\n", "holds no labels"),
        (b"1 cat\n2 dog\n3 eel", "has no number 0"),
        (b"0 cat\n0 dog\n1 eel", "has no number 2"),
        (None, "There is no file"),
    ],
)
def test_a_bad_label_file_is_named_with_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=cause) as caught:
        load_pretrained(Net(), Net().state_dict(), labels=tmp_path / "labels.txt")
    assert "labels.txt" in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [{"labels": [1, 2]}, {"labels": {"a", "b"}}, {"labels": []}, {"pretrained_labels": ANIMALS}],
)
def test_wrong_labels_are_a_config_error(options):
    with pytest.raises(ConfigError, match="abels"):
        load_pretrained(Net(), Net().state_dict(), **options)
