"""A request that got no answer may land at any later time. Nothing may be lost to it."""

import contextlib

import pytest
from remote import stores
from remote.s3_server import key_of
from runs.stamped import Stamped, stamps

import ppckpt
from ppckpt.storage.remote import s3 as remote_s3


class Network:
    def __init__(self, proxy, store=stores.plain):
        self.proxy, self.store = proxy, store
        self.delays = lambda request: False
        self.is_down = False
        proxy.fault = self.fault

    def fault(self, request):
        if self.is_down:
            return "drop the request"
        return "delay" if self.delays(request) else self.store(self.proxy, request)

    def delay_first_tries(self, chosen=lambda request: True):
        tried = set()

        def delays(request):
            if request.is_change and chosen(request):
                tried.symmetric_difference_update([request.purpose])
            return request.purpose in tried

        self.delays = delays

    def break_at(self, method, ending):
        """That request is delayed, and nothing gets through after it."""

        def delays(request):
            self.is_down |= request.method == method and request.path.endswith(ending)
            return self.is_down

        self.delays = delays

    def mend(self):
        self.is_down, self.delays = False, lambda request: False

    def land(self, requests=None):
        assert self.proxy.delayed
        for request in requests or self.proxy.delayed:
            self.store(self.proxy, request) or self.proxy.forward(request)


@pytest.mark.parametrize(("store", "order"), [(stores.plain, -1), (stores.ignores_conditions, 1)])
def test_no_late_request_changes_a_run(s3, s3_server, proxy, job, no_pauses, store, order):
    def files():
        versions = s3_server.versions(f"{key_of(s3)}/").items()
        return {k: v for k, v in versions if not k.endswith((".draft", ".lock"))}

    network = Network(proxy, store)
    with job.checkpointer(s3, keep=ppckpt.Keep(last=1)) as checkpointer:
        job.save(checkpointer, 1)
        network.delay_first_tries()
        job.save(checkpointer, 2)
        network.mend()
        job.save(checkpointer, 3)
        before = files()
        # In order, a late write could bring back the source of a late copy.
        network.land(proxy.delayed[::order])
        assert files() == before
        job.save(checkpointer, 4)
    assert stamps(s3) == {"step-4": 4}


def test_no_late_part_or_copy_changes_the_files_of_a_later_save(s3, proxy, no_pauses, monkeypatch):
    monkeypatch.setattr(remote_s3, "COPY_PART_BYTES", 5 << 20)
    network, job = Network(proxy), Stamped(1200)
    with job.checkpointer(s3) as checkpointer:
        network.delay_first_tries(lambda r: ".pdparams" in r.path or ".states" in r.path)
        job.save(checkpointer, 1, "latest")
        network.mend()
        job.save(checkpointer, 2, "latest")
    network.land()
    assert stamps(s3) == {"latest": 2}


@pytest.mark.parametrize("store", [stores.plain, stores.ignores_conditions])
def test_late_deletes_take_neither_new_weights_nor_a_new_journal_nor_a_new_lease(
    s3, proxy, job, impatient, store
):
    network = Network(proxy, store)
    network.delay_first_tries(lambda request: request.method == "DELETE")
    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 1, "latest")
        job.save(checkpointer, 2, "latest")
    deletes = list(proxy.delayed)
    network.land(deletes)
    assert stamps(s3) == {"latest": 2}
    network.break_at("PUT", f"{key_of(s3)}/latest.pdparams")
    with job.checkpointer(s3) as checkpointer:
        with pytest.raises(ppckpt.SaveError):
            job.save(checkpointer, 3, "latest")
        network.mend()
        network.land(deletes)
        job.save(checkpointer, 4)
    assert stamps(s3) == {"latest": 3, "step-4": 4}


@pytest.mark.parametrize("store", [stores.plain, stores.ignores_delete_conditions])
def test_a_late_prune_does_not_take_a_new_checkpoint_of_that_name(s3, proxy, job, no_pauses, store):
    network = Network(proxy, store)
    with job.checkpointer(s3, keep=ppckpt.Keep(last=1)) as checkpointer:
        job.save(checkpointer, 1)
        network.delay_first_tries(lambda request: request.method == "DELETE")
        job.save(checkpointer, 2)
    network.mend()
    refused = pytest.raises(ppckpt.SaveError, match="would still carry it out")
    expected = contextlib.nullcontext() if store is stores.plain else refused
    with job.checkpointer(s3) as checkpointer, expected:
        job.save(checkpointer, 1)
    network.land()
    assert stamps(s3) == {"step-2": 2, "step-1": 1}


@pytest.mark.parametrize(
    ("lands", "restarted"), [("before the next save", True), ("later", True), ("later", False)]
)
def test_the_late_journal_of_a_failed_save_deletes_nothing(
    s3, s3_server, proxy, job, impatient, monkeypatch, lands, restarted
):
    network = Network(proxy)
    with job.checkpointer(s3, keep=ppckpt.Keep(last=1)) as checkpointer:
        job.save(checkpointer, 1)
        network.break_at("PUT", "/journal.json")
        with pytest.raises(ppckpt.SaveError, match="may not be saved"):
            job.save(checkpointer, 2)
        if not restarted:
            network.mend()
    network.mend()
    if restarted:  # A new process knows nothing of the old one's requests.
        monkeypatch.setattr("ppckpt.storage.remote.urls._storages", {})
    if lands == "before the next save":
        network.land()
    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 3, "latest")
    saved = stamps(s3)
    assert saved in ({"step-1": 1, "latest": 3}, {"step-2": 2, "latest": 3})
    network.land()
    assert s3_server.keys(f"{key_of(s3)}/.ppckpt/") == []
    assert stamps(s3) == saved


def test_a_journal_that_lands_after_its_save_was_cleared_deletes_nothing(s3, proxy, job, impatient):
    network = Network(proxy)
    with job.checkpointer(s3, keep=ppckpt.Keep(last=1)) as checkpointer:
        job.save(checkpointer, 1)
        network.delays = lambda request: request.method == "PUT" and "journal" in request.path
        with pytest.raises(ppckpt.SaveError, match="was not saved"):
            job.save(checkpointer, 2)
    network.mend()
    network.land()
    assert stamps(s3) == {"step-1": 1}


def test_a_late_delete_from_finishing_a_commit_again_takes_nothing(s3, proxy, job, impatient):
    """The weights are in place and still staged, so their version no longer marks the old ones."""
    network = Network(proxy)
    with job.checkpointer(s3) as checkpointer:
        network.break_at("DELETE", "/latest.pdparams")
        with pytest.raises(ppckpt.SaveError):
            job.save(checkpointer, 1, "latest")
        network.mend()
        network.delay_first_tries(lambda request: request.method == "DELETE")
        job.save(checkpointer, 2)
    network.land()
    assert stamps(s3) == {"latest": 1, "step-2": 2}


def test_a_dead_writers_late_placeholder_does_not_empty_the_weights(
    s3, proxy, job, impatient, monkeypatch
):
    network = Network(proxy, stores.ignores_delete_conditions)
    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 1, "latest")
        network.break_at("PUT", f"{key_of(s3)}/latest.pdparams")
        with pytest.raises(ppckpt.SaveError):
            job.save(checkpointer, 2, "latest")
    network.mend()
    monkeypatch.setattr("ppckpt.storage.remote.urls._storages", {})
    with job.checkpointer(s3) as checkpointer:
        job.save(checkpointer, 3)
    network.land()
    assert stamps(s3) == {"latest": 2, "step-3": 3}
