"""Rank 0 commits for many simulated ranks, and its requests to an object store overlap."""

import threading
import time
import uuid

import numpy as np
import pytest

import ppckpt
from ppckpt.formats import manifest
from ppckpt.formats.pickles.encoder import encode
from ppckpt.projects import layouts
from ppckpt.save import receipts
from ppckpt.save.draft import Draft, Member
from ppckpt.save.writer import Writer
from ppckpt.storage import locate
from ppckpt.tensors import ArrayTensor
from ppckpt.tensors.pieces import Piece
from ppckpt.tensors.regions import Region

RANKS = 40
WHOLE = np.arange(RANKS * 3, dtype="float32").reshape(RANKS, 3)


def draft_of(rank, row, step):
    values = {"shards": [ArrayTensor(WHOLE[row : row + 1] + step)]}
    members = {layouts.rank_suffix(rank): Member(encode(values, "rank"), {})}
    if rank == 0:
        members[layouts.WEIGHTS] = Member(encode({}, "weights"), {})
    piece = Piece(("weights", "w"), "w", "float32", WHOLE.shape, Region((row, 0), (1, 3)))
    return Draft(["latest"], step, members=members, pieces=[piece])


def save(run, step, rows):
    """Each rank writes one row."""
    save_id = f"{0:016x}-{step}"
    for rank in range(1, RANKS):
        report = Writer(run, rank=rank)._stage(draft_of(rank, rows[rank], step), save_id)
        receipts.send_receipt(layouts.staging_folder(run, save_id), rank, *report)
    writer = Writer(run, world_size=RANKS)
    try:
        writer.write(draft_of(0, rows[0], step), save_id, time.perf_counter())
    finally:
        writer.release()
    return ppckpt.open_checkpoint((run / "latest").path).weights()["w"]


@pytest.mark.parametrize("most_listed", [0, 1000])
def test_pieces_that_change_between_saves_are_checked_anew(tmp_path, monkeypatch, most_listed):
    monkeypatch.setattr(manifest, "_MAX_LISTED_PIECES", most_listed)
    run, rows = locate(tmp_path), list(range(RANKS))
    for step, order in enumerate([rows, rows, rows[::-1]], 1):
        np.testing.assert_array_equal(save(run, step, order), WHOLE + step)
    with pytest.raises(ppckpt.SaveError, match="do not cover it exactly once"):
        save(run, 4, [1, *rows[1:]])


def test_on_an_object_store_rank_0_moves_the_ranks_files_at_the_same_time(monkeypatch):
    run = locate(f"memory://{uuid.uuid4().hex}/run")
    move, two_at_once = type(run.storage).move, threading.Barrier(2, timeout=60)

    def move_in_pairs(storage, source, target):
        if target.endswith((".pdrank1", ".pdrank2")):
            two_at_once.wait()
        move(storage, source, target)

    monkeypatch.setattr(type(run.storage), "move", move_in_pairs)
    np.testing.assert_array_equal(save(run, 1, list(range(RANKS))), WHOLE + 1)
