"""The harness on real ranks, through its own marker."""

import zlib

import numpy as np
import pytest

from trtconform import GraphBuilder, Mismatch
from trtconform.errors import BuildError, InputError
from trtconform.parallel.collectives import Collective

pytestmark = [pytest.mark.ranks(4), pytest.mark.precisions("fp32")]


def scaling(factor, operator="Mul"):
    op = GraphBuilder("scaling")
    op(operator, op.input("x", [2]), float(factor), name="y")
    return op.model({"y": [2]})


def test_each_distinct_graph_is_built_once_by_its_lowest_rank(build_engine, world, trtconform_record):
    engine = build_engine(scaling(world.rank // 2 + 5))
    assert engine.run({"x": [1, 2]})["y"].tolist() == [[5, 10], [6, 12]][world.rank // 2]
    assert trtconform_record.result.builds[0].built_by_rank == [0, 0, 2, 2][world.rank]


def test_a_build_error_on_one_rank_reaches_all(build_engine, world):
    with pytest.raises(BuildError, match="NoSuchOp"):
        build_engine(scaling(1, "NoSuchOp" if world.rank == 3 else "Mul"))


@pytest.mark.slow
def test_more_than_2_gib_reaches_the_ranks_that_need_it(world):
    size = 2**31 + 2**20 + 8
    data = memoryview(np.arange(size // 8)).cast("B") if world.rank == 2 else None
    received = world.send_bytes(data, 2, [1])
    sums = world.allgather(received and (received.nbytes, zlib.crc32(received)))
    assert sums == [None, sums[2], sums[2], None] and sums[2][0] == size


def test_the_ranks_share_a_temporary_folder(world, shared_tmp_path):
    (shared_tmp_path / str(world.rank)).touch()
    world.barrier()
    assert sorted(path.name for path in shared_tmp_path.iterdir()) == ["0", "1", "2", "3"]


def test_one_differing_bit_on_one_rank_shows(golden, world):
    values = np.ones(1000, np.float32)
    golden.check_ranks_agree({"y": values})
    values[500] = np.nextafter(values[500], 2) if world.rank == 2 else 1
    with pytest.raises(Mismatch, match="output 'y' on rank 2 differs"):
        golden.check_ranks_agree({"y": values})


def test_a_collective_that_does_not_divide_is_refused():
    with pytest.raises(InputError, match="cannot split 6 rows over 4 ranks"):
        Collective("reduce_scatter", 4, "sum").result_shape((6, 2))
