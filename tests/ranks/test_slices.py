import itertools
import json
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppckpt import ConfigError, SaveError, Shard
from ppckpt.formats.manifest import Manifest, dump_manifest, parse_manifest
from ppckpt.storage.memory import MemoryFile
from ppckpt.tensors import lazy as tensors
from ppckpt.tensors import regions as regions_module
from ppckpt.tensors.pieces import Piece, assemble, check_shard
from ppckpt.tensors.regions import Region, parts_to_write


class WatchedFile(MemoryFile):
    """Refuses to read a byte that was not verified first."""

    def __init__(self, data):
        super().__init__("shard", data)
        self.verified = set()

    def prepare(self, spans):
        self.verified.update(*(range(*span) for span in spans))

    def read_into(self, offset, buffer):
        assert self.verified.issuperset(range(offset, offset + len(buffer)))
        super().read_into(offset, buffer)


KEY = ("weights", "w")
shapes = st.lists(st.integers(1, 6), max_size=4).map(tuple)


def runs(draw, length):
    cuts = draw(st.lists(st.integers(0, length), max_size=2))
    return list(itertools.pairwise([0, *sorted(cuts), length]))


@st.composite
def layouts(draw, shape):
    """Boxes on a grid, some of them cut again into flat ranges."""
    found = []
    for box in itertools.product(*(runs(draw, length) for length in shape)):
        region = Region.of_box(box)
        flats = runs(draw, region.size) if draw(st.booleans()) else [None]
        found += [region._replace(flat=flat) for flat in flats]
    return found


def values_in(whole, region):
    box = whole[(*(slice(*bounds) for bounds in region.box), ...)]
    return box.reshape(-1)[slice(*region.flat)] if region.flat else box


def through_a_manifest(pieces_by_rank):
    sent = json.loads(json.dumps(pieces_by_rank))
    sharded = assemble([Piece.from_json(piece) for piece in pieces] for pieces in sent)
    manifest = Manifest("0" * 16 + "-1", 1, 0.0, 1, {}, len(sent), {}, sharded)
    assert parse_manifest(dump_manifest(manifest), "manifest") == manifest
    return manifest


def stored(whole, layout, replicas=1):
    """The manifest, each rank's files, and the tensor that they make up."""
    pieces, files = [], []
    for region, turn in itertools.product(layout, range(replicas)):
        held = tensors.ArrayTensor(values_in(whole, region))
        parts = list(parts_to_write(whole.shape, region, whole.itemsize, turn, replicas))
        pieces.append([Piece(KEY, "w", held.dtype, whole.shape, part) for part in parts])
        files.append([WatchedFile(region.part(held, part).read().tobytes()) for part in parts])
    manifest = through_a_manifest(pieces)

    def find(rank, position, dtype, shape):
        return tensors.FileTensor(files[rank][position], 0, dtype, shape)

    return manifest, files, manifest.sharded[0].joined(find)


@pytest.mark.slow
@settings(max_examples=150)
@given(st.data(), shapes, st.integers(1, 3), st.integers(2, 40))
def test_any_layout_loads_into_any_other_and_stores_each_byte_once(data, shape, replicas, least):
    whole = np.arange(math.prod(shape), dtype="int16").reshape(shape)
    with (
        mock.patch.multiple(tensors, _SHORT_ROW_BYTES=least, READ_BYTES=48, CHUNK_BYTES=48),
        mock.patch.multiple(regions_module, _LEAST_STRIP_BYTES=least, _LEAST_ROW_BYTES=2),
    ):
        _, files, joined = stored(whole, data.draw(layouts(shape)), replicas)
        assert sum(file.size for own in files for file in own) == whole.nbytes
        for region in data.draw(layouts(shape)):
            part, expected = region.read_from(joined), values_in(whole, region)
            np.testing.assert_array_equal(part.read(), expected, strict=True)
            assert b"".join(chunk.tobytes() for chunk in part.chunks()) == expected.tobytes()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_rank_reads_little_more_than_its_share(axis, ranks):
    whole = np.zeros((768, 768), "float32")

    def split(count):
        ends = itertools.pairwise(768 * rank // count for rank in range(count + 1))
        return [Region.of_box((span, (0, 768))[:: -1 if axis else 1]) for span in ends]

    _, _, joined = stored(whole, split(4))
    for region in split(ranks):
        spans = region.read_from(joined).spans()
        assert sum(stop - start for _, (start, stop) in spans) <= 1.2 * region.size * 4


def test_a_part_of_a_whole_file_is_read_without_the_other_columns():
    whole = tensors.FileTensor(MemoryFile("whole", bytes(8 << 14)), 0, "float32", (8, 4096))
    spans = Region((0, 1024), (8, 1024)).read_from(whole).spans()
    assert sum(stop - start for _, (start, stop) in spans) == whole.nbytes // 4


def test_replicas_write_equal_shares():
    _, files, _ = stored(np.zeros((48, 8)), [Region((0, 0), (48, 4)), Region((0, 4), (48, 4))], 2)
    assert [sum(file.size for file in own) for own in files] == [48 * 2 * 8] * 4


@st.composite
def any_regions(draw):
    region = Region.of_box([sorted(draw(st.tuples(*[st.integers(0, n)] * 2))) for n in (2, 3)])
    flat = sorted(draw(st.tuples(*[st.integers(0, region.size)] * 2)))
    return region._replace(flat=tuple(flat)) if draw(st.booleans()) else region


@pytest.mark.slow
@given(layouts((2, 3)), st.lists(any_regions(), max_size=2), st.integers(0, 2))
@settings(max_examples=400)
def test_pieces_commit_only_if_they_cover_the_tensor_exactly_once(layout, more, dropped):
    layout = [*layout[dropped:], *more] or layout
    whole = np.arange(6).reshape(2, 3)
    pieces = [[Piece(KEY, "w", "float32", (2, 3), region)] for region in layout]
    if sorted(v for region in layout for v in values_in(whole, region).flat) == list(range(6)):
        assert sum(region.size for region in assemble(pieces)[0].regions) == 6
    else:
        with pytest.raises(SaveError, match="gap|overlaps"):
            assemble(pieces)


@pytest.mark.parametrize(
    ("version", "layout"),
    [
        (1, [Region((0, 0), (2, 4))]),
        (1, [Region((0, 3), (2, 1)), Region((0, 0), (2, 3))]),
        (1, [Region((row, 0), (1, 4), (0, 4)) for row in (0, 1)]),
        (2, [Region((0, 0), (2, 4), flat) for flat in ((0, 3), (3, 8))]),
        (2, [Region((row, column), (1, 2)) for row in (0, 1) for column in (0, 2)]),
    ],
)
def test_format_2_is_written_only_where_format_1_cannot_say_it(version, layout):
    manifest, _, _ = stored(np.zeros((2, 4)), layout)
    assert json.loads(dump_manifest(manifest))["version"] == version


@pytest.mark.parametrize("arguments", [(2, 0, 4), (0, 2, 4), (0, -1, 4), (0, 0.5, 4)])
def test_a_shard_that_does_not_fit_its_tensor_is_refused(arguments):
    with pytest.raises(ConfigError):
        check_shard(Shard(*arguments), (3, 3), "w")
