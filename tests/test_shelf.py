"""Large messages as files: they arrive as Flower's own would, and leave nothing on the disk."""

import io

import numpy as np
import pytest
import torch
from federation import play
from flwr.app import Array, ArrayRecord
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.object_store import NoObjectInStoreError
from helpers import normal

from strategies.flower import wire
from strategies.flower_internals.inflating import arrays_size, inflate
from strategies.flower_internals.shelf import Shelf, ShelfStore
from strategies.protocol.packets import Packet


def pieces_of(record):
    return {id_: own.deflate() for id_, own in get_all_nested_objects(record).items()}


def test_an_array_of_several_chunks_is_put_together_as_it_was():
    tensors = {
        "large": normal(3_000_000),
        "repeated": torch.zeros(4_000_000),
        "small": normal(2, 3),
    }
    pieces = pieces_of(record := ArrayRecord(tensors))
    assert arrays_size(pieces) > 4 * 7_000_000 > sum(map(len, pieces.values()))
    found = inflate(record.object_id, pieces).to_torch_state_dict()
    assert all(torch.equal(found[name], own) for name, own in tensors.items()) and not pieces


@pytest.mark.parametrize(
    "tensor", [normal(3, 4).T, torch.tensor(7), torch.zeros(0, 2), normal(5) > 0]
)
def test_a_tensor_travels_in_numpys_own_format(tensor):
    (record,) = wire.to_content(Packet({}, {"t": tensor})).array_records.values()
    assert np.array_equal(np.load(io.BytesIO(record["t"].data)), tensor.numpy())
    assert record["t"].shape == tuple(tensor.shape)


def test_the_store_takes_only_announced_pieces_that_match_their_hash_and_forgets_them(tmp_path):
    store, array = ShelfStore(shelf := Shelf(tmp_path)), Array(normal(9))
    pieces = pieces_of(array)
    with pytest.raises(NoObjectInStoreError):
        store.put(array.object_id, pieces[array.object_id])
    assert {*store.preregister(1, get_object_tree(array))} == pieces.keys()
    assert store.get(array.object_id) == b""
    with pytest.raises(ValueError, match="does not match its hash"):
        store.put(array.object_id, b"other")
    for id_, content in pieces.items():
        store.put(id_, content)
    assert {id_: shelf.read(id_) for id_ in pieces} == pieces
    store.delete(array.object_id)
    assert store.get(array.object_id) is None and not list(shelf.stored.iterdir())


def test_a_name_that_is_no_hash_reads_no_file(tmp_path):
    (shelf := Shelf(tmp_path)).empty()
    (tmp_path / "secret").write_text("key")
    assert shelf.read("../../../secret") is None


def test_after_its_rounds_a_server_keeps_no_update(init, make_link):
    folder = init()
    assert play(make_link, folder).summary["skipped-rounds"] == 0
    assert [own.name for own in Shelf(folder / "server").folder.rglob("*") if own.is_file()] == [
        "news"
    ]
