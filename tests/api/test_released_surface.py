"""What was released keeps working.

`released.json` holds `surface.describe()` of each release, under the release's commit.
"""

import json
from pathlib import Path

import pytest
from api import surface

RELEASES = json.loads(Path(__file__).with_name("released.json").read_text("utf-8"))

# Each released default that gave a wrong result, with the one that may take its place.
CORRECTED_DEFAULTS = {
    # With 'max', retention kept the worst checkpoints when the metric was a loss.
    ("ppckpt.Keep", "mode POSITIONAL_OR_KEYWORD = 'max'"): "mode POSITIONAL_OR_KEYWORD = None",
}


@pytest.fixture(scope="module")
def now():
    return surface.describe()


@pytest.fixture(params=RELEASES)
def release(request):
    return RELEASES[request.param]


def with_corrections(name, released, today):
    """Return the released parameters, with the corrections that today's signature has made."""
    corrected = (CORRECTED_DEFAULTS.get((name, parameter)) for parameter in released)
    return [new if new in today else old for old, new in zip(released, corrected)]


def test_every_released_call_still_binds_in_the_same_way(release, now):
    for name, parameters in release["signatures"].items():
        today = now["signatures"][name]
        released = with_corrections(name, parameters, today)
        by_position = [parameter for parameter in released if " POSITIONAL" in parameter]
        assert today[: len(by_position)] == by_position, name
        assert set(released) <= set(today), name
        assert all(" = " in added or " VAR_" in added for added in set(today) - set(released)), name


@pytest.mark.parametrize("part", ["classes", "flags"])
def test_every_released_member_and_flag_is_still_there(release, now, part):
    for name, released in release[part].items():
        assert set(released) <= set(now[part][name]), name


def test_every_released_config_key_has_its_meaning(release, now):
    assert release["config keys"].items() <= now["config keys"].items()
