import pytest
from visualdl import LogReader

from ppckpt import ConfigError, VisualDLLog


def curve(directory):
    (path,) = directory.iterdir()
    points = LogReader(file_path=str(path)).get_data("scalar", "loss")
    return [(point.id, point.value) for point in points]


def log_steps(directory, resumed, steps, value):
    log = VisualDLLog(directory, step=resumed)
    for step in steps:
        log.add(step, {"loss": value})


@pytest.mark.parametrize("tail", [b"", b"\x20\0\0", b"\x20" + bytes(7) + b"\n\x1e", bytes(64)])
def test_a_resume_drops_lost_points_and_a_torn_record(tmp_path, tail):
    log_steps(tmp_path, 0, [1, 2, 3, 4], 1.0)
    with next(tmp_path.iterdir()).open("ab") as file:
        file.write(tail)
    log_steps(tmp_path, 2, [2, 3], 2.0)
    assert curve(tmp_path) == [(1, 1.0), (2, 1.0), (3, 2.0)]


def test_a_run_that_starts_over_has_a_new_curve(tmp_path):
    log_steps(tmp_path, 0, [0, 1, 2], 1.0)
    log_steps(tmp_path, 0, [0, 1], 2.0)
    assert curve(tmp_path) == [(0, 2.0), (1, 2.0)]


def test_a_log_that_cannot_be_written_warns_once_and_training_goes_on(tmp_path, caplog):
    log = VisualDLLog(tmp_path / "vdl")
    (tmp_path / "vdl").rename(tmp_path / "gone")
    log.add(1, {"loss": 1})
    log.add(2, {"loss": 1})
    assert caplog.text.count("losing points") == 1


def test_a_remote_directory_is_refused():
    with pytest.raises(ConfigError, match="local directory"):
        VisualDLLog("memory://run/vdl")
