"""Combines scalars over the blocks that share a row, through global memory.

Each block writes its value to a word of its own, and waits until none of its row's words is
empty. A word is its own flag, so nothing needs a fence.

The wait always ends. A GPU starts blocks in the order of their index, as NVIDIA's own scans
assume, so only one row at a time can lack some. And `geometry.row_cut` gives a row far fewer
blocks than the GPU holds at once.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from jaxloss._backends.mosaic_gpu.geometry import LANES
from jaxloss._backends.mosaic_gpu.intrinsics import SCALAR, address_of, run_ptx
from jaxloss._core.operands import Operands

_SLOTS = 8  # One for each maximum and sum that a formula takes.
_EMPTY = 0xFFFFFFFF  # As a float32 it is a NaN, and so is the number below it.
_LAYOUT = plgpu.Layout.WG_STRIDED((LANES,), vec_size=1)

_SEND = """{{
.reg .pred p;
.reg .b32 word;
setp.eq.u32 p, $0, 0;
mov.b32 word, $2;
min.u32 word, word, {empty} - 1;
@p st.relaxed.gpu.global.b32 [$1], word;
}}"""
# Thread i waits for block i. The threads that have no block keep the value $3.
_RECEIVE = """{{
.reg .pred p;
.reg .b32 word;
.reg .b64 place;
mov.b32 word, $3;
mad.wide.u32 place, $1, 4, $2;
setp.lt.u32 p, $1, {blocks};
waiting:
@p ld.relaxed.gpu.global.b32 word, [place];
setp.eq.u32 p, word, {empty};
@p bra waiting;
bar.warp.sync -1;
mov.b32 $0, word;
}}"""


class Mailbox:
    @staticmethod
    def empty(rows: int, blocks: int) -> Array:
        return jnp.full((rows, _SLOTS * blocks), _EMPTY, jnp.uint32)

    def __init__(self, mail: Any, row: Array, block: Array):
        self._mail, self._row, self._block = mail, row, block
        self._blocks = mail.shape[1] // _SLOTS
        self._starts = iter(range(0, mail.shape[1], self._blocks))

    def reduce(self, values: Operands, collapse: Callable, neutral: float) -> Operands:
        """Combines in the same order in every block, so that all get the same bits."""
        starts = {name: jnp.int32(next(self._starts)) for name in values}
        for name, start in starts.items():
            self._send(start + self._block, values[name])
        return {name: collapse(self._receive(start, neutral)) for name, start in starts.items()}

    def _send(self, column: Array, value: Array) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR, SCALAR))
        def send(_: Any, mail: Any, value: Any, *position: Any) -> None:
            operands = [mgpu.thread_idx(), address_of(mail, position), value.registers.item()]
            run_ptx(_SEND.format(empty=_EMPTY), operands, "r,l,f,~{memory}")

        send(self._mail, value, self._row, column)

    def _receive(self, start: Array, neutral: float) -> Array:
        result = plgpu.ShapeDtypeStruct((LANES,), np.dtype(np.float32), layout=_LAYOUT)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR), return_type=result)
        def receive(_: Any, mail: Any, *position: Any) -> Any:
            f32, code = ir.F32Type.get(), _RECEIVE.format(empty=_EMPTY, blocks=self._blocks)
            operands = [mgpu.thread_idx(), address_of(mail, position), mgpu.c(neutral, f32)]
            word = llvm.inline_asm(f32, operands, code, "=f,r,l,f,~{memory}", has_side_effects=True)
            registers = np.full(1, vector.broadcast(ir.VectorType.get((1,), f32), word), object)
            return mgpu.FragmentedArray(
                _registers=registers, _layout=_LAYOUT.to_mgpu(), _is_signed=None
            )

        return receive(self._mail, self._row, start)
