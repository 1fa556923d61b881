import pytest
from device import simulated


def pytest_collection_modifyitems(config, items):
    """Off the device, these tests run in the child process that one of them starts."""
    if not simulated.in_use():
        inner = [
            item
            for item in items
            if "device" in getattr(item, "fixturenames", ()) and item.path.parent.name == "device"
        ]
        items[:] = [item for item in items if item not in inner]
        config.hook.pytest_deselected(items=inner)


@pytest.fixture
def device(monkeypatch):
    """The job is on the second device, since a thread that selects none gets the first."""
    import paddle

    device = simulated.Device()
    capacity, device.broken_rules = device.capacity_bytes, 0
    paddle.set_device("sim:1")
    simulated.require_current_device(monkeypatch)
    yield device
    broken_rules = device.broken_rules
    device.step_is_queued = device.link_bytes_per_second = 0
    device.capacity_bytes = capacity
    paddle.disable_static()
    paddle.set_device("sim:0")
    paddle.empty([0])
    assert broken_rules == 0
