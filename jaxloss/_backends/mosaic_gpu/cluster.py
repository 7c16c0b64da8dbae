"""Combines scalars over the blocks of a cluster. `mailbox.py` costs 262,144 classes 12% more.

Each block sends its value to every block's shared memory with `st.async`, which signals a
barrier there on arrival. Reading a peer's memory after a cluster barrier is no substitute:
a releasing barrier waits for all global stores and costs a fifth of the speed, and a
relaxed one lets stale values through. Pallas offers `st.async` only for whole tiles.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm

from jaxloss._backends.mosaic_gpu.intrinsics import SCALAR, run_ptx
from jaxloss._backends.mosaic_gpu.launch import Refs
from jaxloss._backends.mosaic_gpu.mailbox import SLOTS, Reduction
from jaxloss._core.operands import Operands

# In each snippet $0 is the thread, $1 the barriers and $2 the mail.
_OPEN = """{{
.reg .pred p;
setp.eq.u32 p, $0, 0;
{expectations}
fence.mbarrier_init.release.cluster;
barrier.cluster.arrive.relaxed;
barrier.cluster.wait;
}}"""
_EXPECT = """@p mbarrier.init.shared::cta.b64 [$1+{barrier}], 1;
@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1+{barrier}], {bytes};
"""
# Thread i writes value $4 to block i, in the place of the sending block $3.
_SEND = """{{
.reg .pred p;
.reg .b32 signal, place;
setp.lt.u32 p, $0, {blocks};
mad.lo.u32 place, $3, 4, $2;
@p mapa.shared::cluster.u32 signal, $1, $0;
@p mapa.shared::cluster.u32 place, place, $0;
@p st.async.shared::cluster.mbarrier::complete_tx::bytes.f32
   [place+{place}], $4, [signal+{barrier}];
}}"""
_WAIT = """{{
.reg .pred p;
waiting:
mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [$1+{barrier}], 0;
@!p bra waiting;
}}"""


class ClusterMailbox:
    """Every block waits for all of its mail, so none exits while another writes to it."""

    @staticmethod
    def scratch(blocks: int) -> dict[str, Any]:
        return {
            "delivered": plgpu.SMEM((SLOTS, 2), jnp.int32),  # Barriers of 64 bits.
            "mail": plgpu.SMEM((SLOTS, blocks), jnp.float32),
        }

    def __init__(self, scratch: Refs, block: Array):
        self._barriers, self._mail, self._block = scratch["delivered"], scratch["mail"], block
        self._blocks = self._mail.shape[1]
        self._slots = iter(range(SLOTS))
        expected = (_EXPECT.format(barrier=8 * s, bytes=4 * self._blocks) for s in range(SLOTS))
        self._run(_OPEN.format(expectations="".join(expected)))

    def reduce(self, values: Operands, how: Reduction) -> Operands:
        """Combines in the same order in every block, so that all get the same bits."""
        slots, blocks = {name: next(self._slots) for name in values}, self._blocks
        for name, slot in slots.items():
            code = _SEND.format(blocks=blocks, place=4 * blocks * slot, barrier=8 * slot)
            self._run(code, self._block, values[name], constraints=",r,f")
        for slot in slots.values():
            self._run(_WAIT.format(barrier=8 * slot))
        return {
            name: functools.reduce(how.combine, [self._mail[slot, k] for k in range(blocks)])
            for name, slot in slots.items()
        }

    def _run(self, code: str, *scalars: Array, constraints: str = "") -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType(), *[SCALAR] * len(scalars)))
        def run(_: Any, barriers: Any, mail: Any, *scalars: Any) -> None:
            thread = mgpu.thread_idx()
            addresses = [
                llvm.ptrtoint(thread.type, utils.memref_ptr(ref)) for ref in (barriers, mail)
            ]
            operands = [thread, *addresses, *(scalar.registers.item() for scalar in scalars)]
            run_ptx(code, operands, f"r,r,r{constraints},~{{memory}}")

        run(self._barriers, self._mail, *scalars)
