"""The planner, on plain numbers."""

import dataclasses
import itertools

import pytest

from jaxloss._backends.head import plan
from jaxloss._backends.head.plan import MIB, Problem

LIMIT = 1280 * MIB
QWEN = Problem(8192, 1024, 151936, LIMIT, stored=2, kernel_gradient=2)
PROBLEMS = [
    dataclasses.replace(
        QWEN, examples=n, depth=d, classes=c, memory_limit=limit, stored=stored, kernel_gradient=g
    )
    for n, d, c, limit, stored, g in itertools.product(
        [1, 300, 8192, 100003],
        [7, 384, 4096],
        [1000, 50257, 1310720],
        [MIB, 64 * MIB, LIMIT],
        [2, 4],
        [0, 2],
    )
]


def keeping(problem):
    return dataclasses.replace(problem, kept_bytes=plan.kept_bytes(problem))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_a_block_of_xla_fits_the_limit_if_one_row_does(platform):
    for problem in PROBLEMS:
        chosen = plan.on_xla(dataclasses.replace(keeping(problem), platform=platform))
        rows = chosen.walk.rows
        assert chosen.width >= problem.classes
        assert rows == 1 or rows * chosen.width * problem.stored <= problem.memory_limit
        assert 0 < chosen.piece <= chosen.width


def test_a_block_of_the_tensor_cores_has_whole_tiles_and_fits_where_they_are_taken():
    for problem in PROBLEMS:
        chosen = plan.on_tensor_cores(problem)
        unit = 64 if chosen.is_narrow else 256
        assert chosen.walk.rows % unit == chosen.width % unit == chosen.depth % 64 == 0
        if plan.suits_tensor_cores(problem, problem.stored == 4) and not chosen.is_narrow:
            spare = 2 * problem.depth * problem.classes * bool(problem.kernel_gradient)
            assert chosen.walk.rows * chosen.width * problem.stored <= problem.memory_limit + spare


@pytest.mark.parametrize("classes", [2, 64, 65])
def test_a_deep_kernels_gradient_is_wider_than_one_tile(classes):
    assert plan.on_tensor_cores(dataclasses.replace(QWEN, classes=classes)).gradient_width == 128


@pytest.mark.parametrize("planner", [plan.on_xla, plan.on_tensor_cores])
def test_a_kept_block_fits_its_room_and_that_the_limit(planner):
    kept = [(problem, planner(problem)) for problem in map(keeping, PROBLEMS)]
    assert sum(chosen.keeps for _, chosen in kept) > len(kept) / 8
    for problem, chosen in kept:
        assert problem.kept_bytes <= problem.memory_limit
        block = chosen.walk.rows * chosen.width * problem.stored
        assert not chosen.keeps or (block < problem.kept_bytes and not chosen.walk.tail)


@pytest.mark.parametrize(("limit", "rows"), [(LIMIT, 4096), (3072 * MIB, 8192), (700 * MIB, 2048)])
def test_a_higher_limit_keeps_more(limit, rows):
    chosen = plan.on_tensor_cores(keeping(dataclasses.replace(QWEN, memory_limit=limit)))
    assert (chosen.walk.rows, chosen.keeps) == (rows, True)


def test_shallow_features_store_no_logits_unless_they_need_a_pass():
    shallow = dataclasses.replace(QWEN, depth=128)
    assert plan.on_tensor_cores(shallow).is_narrow
    assert plan.kept_bytes(shallow) == 0
    assert not plan.on_tensor_cores(dataclasses.replace(shallow, has_pass=True)).is_narrow


def test_a_kernel_is_copied_only_if_that_costs_less_than_gathering_its_columns():
    def is_transposed(**changes):
        return plan.on_tensor_cores(dataclasses.replace(QWEN, **changes)).is_transposed

    assert is_transposed()
    assert not is_transposed(examples=256)
    assert not is_transposed(kernel_gradient=0)
    assert is_transposed(examples=256, slots=32)
    assert is_transposed(examples=256, kernel_is_transposed=True)
    assert is_transposed(examples=256, classes=50257)


def test_only_independent_classes_are_cut_into_chunks():
    many = Problem(128, 768, 2812281, LIMIT, stored=2, kernel_gradient=2)
    for planner in (plan.on_tensor_cores, plan.in_dense_blocks):
        assert planner(many).classes == many.classes
        assert planner(dataclasses.replace(many, by_row=False)).classes * 768 * 4 < LIMIT


def test_few_examples_take_the_plain_computation_if_it_fits():
    def takes_kernels(**changes):
        return plan.suits_tensor_cores(dataclasses.replace(QWEN, **changes), has_cap=False)

    in_float32 = {"is_scaled": True, "copies": 1, "has_units": True, "kernel_gradient": 4}
    assert takes_kernels(examples=256)
    assert takes_kernels(examples=512, **in_float32)
    assert not takes_kernels(examples=64)
    assert not takes_kernels(examples=256, **in_float32)
    assert not takes_kernels(examples=256, classes=4096)
    assert takes_kernels(examples=128, depth=1024, classes=2**21)


def test_a_cpu_gathers_many_listed_classes_only_to_keep_a_block():
    many = dataclasses.replace(QWEN, platform="cpu", slots=32)
    assert not plan.suits_xla_engine(many)
    assert plan.suits_xla_engine(keeping(many))
    assert plan.suits_xla_engine(dataclasses.replace(many, slots=2))
