"""Every collective against its exact value. On a GPU each is also done by NCCL alone, to show whose a fault is."""

import ml_dtypes
import pytest

from trtconform.parallel.collectives import OPERATIONS, REDUCING, REDUCTIONS, ROOTED

pytestmark = pytest.mark.ranks(2, 4, on_request=8)
MOVING = [operation for operation in OPERATIONS if operation not in REDUCING]
once = pytest.mark.precisions("fp32")


@pytest.mark.parametrize("operation", MOVING)
def test_moves(check_collective, operation):
    check_collective(operation)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("operation", REDUCING)
def test_reduces(check_collective, operation, reduction):
    check_collective(operation, reduction)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_between_matrix_products(check_collective, operation):
    check_collective(operation, between_products=True)


@once
@pytest.mark.parametrize("dtype", ["int32", "int64", "int8", "uint8"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_integers(check_collective, operation, dtype):
    check_collective(operation, dtype=dtype)


@once
@pytest.mark.parametrize("dtype", [bool, ml_dtypes.float8_e4m3fn], ids=["bool", "fp8"])
@pytest.mark.parametrize("operation", MOVING)
def test_types_that_travel_as_bytes(check_collective, operation, dtype):
    check_collective(operation, dtype=dtype)


@once
@pytest.mark.parametrize("operation", ROOTED)
def test_other_roots(check_collective, world, operation):
    for root in range(1, world.size):
        check_collective(operation, root=root)


@once
@pytest.mark.ranks(4, on_request=8)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_subgroups_with_communicators_of_their_own(check_collective, world, operation):
    """The even and the odd ranks, each numbered backwards."""
    check_collective(operation, world=world.split(world.rank % 2, order=-world.rank))


@once
@pytest.mark.ranks(4, on_request=8)
def test_subgroups_by_the_groups_attribute(check_collective, world):
    check_collective("all_reduce", group=tuple(range(world.rank % 2, world.size, 2)))
