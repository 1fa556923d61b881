import importlib

import pytest
from trainer_runs import ROOT

from ppckpt import ConfigError

LIST = "cats/a 1.jpg 0\n狗/2.jpg 1\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    read_label_list = importlib.import_module("classifier.label_list").read_label_list
    for name in ("cats/a 1.jpg", "狗/2.jpg"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()

    def read(text, encoding="utf-8"):
        (tmp_path / "list.txt").write_bytes(text.encode(encoding))
        samples = read_label_list(tmp_path / "list.txt", tmp_path, class_num=2)
        return [(image.relative_to(tmp_path).as_posix(), label) for image, label in samples]

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (LIST, "utf-8"),
        (LIST, "utf-8-sig"),
        (LIST, "utf-16"),
        (LIST.replace("\n", " \r\n\r\n").replace("/", "\\"), "utf-8"),
        ("cats/a 1.jpg\t0\n狗/2.jpg   1", "utf-8"),
        ('"cats/a 1.jpg",0\n狗/2.jpg;1', "utf-8"),
    ],
)
def test_a_list_reads_alike_however_it_was_saved(read, text, encoding):
    assert read(text, encoding) == [("cats/a 1.jpg", 0), ("狗/2.jpg", 1)]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (LIST + "狗/2.jpg dog", "utf-8", "line 3.*is not like"),
        (LIST + "狗/2.jpg -1", "utf-8", "line 3.*is not like"),
        (LIST + "狗/2.jpg 2", "utf-8", "line 3.*Arch.class_num"),
        (LIST + "狗/3.jpg 1", "utf-8", "line 3.*no image"),
        (LIST, "gbk", "not UTF-8"),
        ("\n", "utf-8", "no images"),
    ],
)
def test_a_wrong_list_is_refused_with_its_line_and_cause(read, text, encoding, message):
    with pytest.raises(ConfigError, match=message):
        read(text, encoding)
