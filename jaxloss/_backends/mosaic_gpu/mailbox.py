"""Combines scalars over the blocks that share a row, where they are not one cluster.

Each block writes its value to a word of its own in global memory, and waits until none of its
row's words is empty. A word is its own flag, so nothing needs a fence.

The wait ends because a GPU starts blocks in the order of their index, so only one row at a time
can lack some. CUDA does not promise that order, but NVIDIA's own CUB relies on it too. And
`geometry.row_cut` gives a row at most half the blocks that the GPU holds at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from jaxloss._backends.mosaic_gpu.geometry import LANES
from jaxloss._backends.mosaic_gpu.intrinsics import SCALAR, address_of, run_ptx
from jaxloss._backends.mosaic_gpu.tiles import Span
from jaxloss._core.operands import Operands

SLOTS = 8  # One for each maximum and sum that a formula takes.
_EMPTY = 0xFFFFFFFF  # As a float32 it is a NaN, and so is the number below it.
_THREADS = Span(0, LANES, 1)

_SEND = """{{
.reg .pred p;
.reg .b32 word;
setp.eq.u32 p, $0, 0;
mov.b32 word, $2;
min.u32 word, word, {empty} - 1;
@p st.relaxed.gpu.global.b32 [$1], word;
}}"""
# A thread that has a block reads all of its words in each round, so that the waits overlap.
_RECEIVE = """{{
.reg .pred has_block, p;
.reg .b64 place;
setp.lt.u32 has_block, ${thread}, {blocks};
mad.wide.u32 place, ${thread}, 4, ${words};
waiting:
setp.ne.u32 p, 0, 0;
{reads}
@p bra waiting;
bar.warp.sync -1;
}}"""
_READ = """mov.b32 ${result}, 0;
@has_block ld.relaxed.gpu.global.b32 ${result}, [place+{offset}];
"""
_CHECK = "setp.eq.or.u32 p, ${result}, {empty}, p;"


class Reduction(NamedTuple):
    combine: Callable[[Array, Array], Array]
    collapse: Callable[[Array], Array]
    neutral: float


class Mailbox:
    @staticmethod
    def empty(rows: int, blocks: int) -> Array:
        return jnp.full((rows, SLOTS * blocks), _EMPTY, jnp.uint32)

    def __init__(self, mail: Any, row: Array, block: Array):
        self._mail, self._row, self._block = mail, row, block
        self._blocks = mail.shape[1] // SLOTS
        self._starts = iter(range(0, mail.shape[1], self._blocks))

    def reduce(self, values: Operands, how: Reduction) -> Operands:
        """Combines in the same order in every block, so that all get the same bits."""
        starts = [next(self._starts) for _ in values]
        for start, value in zip(starts, values.values(), strict=True):
            self._send(start + self._block, value)
        has_block = _THREADS.columns() < self._blocks
        return {
            name: how.collapse(jnp.where(has_block, words, how.neutral))
            for name, words in zip(values, self._receive(starts[0], len(starts)), strict=True)
        }

    def _send(self, column: Array, value: Array) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR, SCALAR))
        def send(_: Any, mail: Any, value: Any, *position: Any) -> None:
            operands = [mgpu.thread_idx(), address_of(mail, position), value.registers.item()]
            run_ptx(_SEND.format(empty=_EMPTY), operands, "r,l,f,~{memory}")

        send(self._mail, value, self._row, column)

    def _receive(self, start: int, count: int) -> list[Array]:
        """For each of `count` slots, thread i gets the value of block i."""
        reads = [_READ.format(result=k, offset=4 * self._blocks * k) for k in range(count)]
        reads += [_CHECK.format(result=k, empty=_EMPTY) for k in range(count)]
        code = _RECEIVE.format(
            thread=count, words=count + 1, blocks=self._blocks, reads="".join(reads)
        )
        types = [plgpu.ShapeDtypeStruct((LANES,), np.dtype(np.int32), _THREADS.layout)] * count

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR), return_type=types)
        def receive(_: Any, mail: Any, *position: Any) -> Any:
            operands = [mgpu.thread_idx(), address_of(mail, position)]
            return _of_each_thread(code, count, operands, "r,l,~{memory}", _THREADS.layout)

        found = receive(self._mail, self._row, jnp.int32(start))
        return [lax.bitcast_convert_type(words, jnp.float32) for words in found]


def _of_each_thread(code: str, count: int, operands: list, constraints: str, layout: Any) -> list:
    """The `count` integers that `code` leaves in its first operands."""
    i32 = ir.IntegerType.get_signless(32)
    type_ = llvm.StructType.get_literal([i32] * count) if count > 1 else i32
    found = llvm.inline_asm(
        type_, operands, code, "=&r," * count + constraints, has_side_effects=True
    )
    words = [llvm.extractvalue(i32, found, [k]) for k in range(count)] if count > 1 else [found]
    registers = (vector.broadcast(ir.VectorType.get((1,), i32), word) for word in words)
    return [
        mgpu.FragmentedArray(
            _registers=np.full(1, own, object), _layout=layout.to_mgpu(), _is_signed=True
        )
        for own in registers
    ]
