"""Runs a job: on each shard, differentiably, by a kernel or by XLA."""

import dataclasses
from functools import partial

from jax import Array, lax

from jaxloss import _dispatch, _mesh, _routes
from jaxloss._autodiff import differentiable
from jaxloss._job import Job, Operands


def run(job: Job, operands: Operands) -> Array:
    """The loss, with size 1 on the axes that were summed."""
    if not _mesh.mesh_of(operands.values()).explicit_axes:
        return _run_local(job, job.class_shards, operands)

    shape = operands["predictions"].shape
    layout = _common_layout(operands)
    layouts = {
        name: tuple(layout[axis] if n == shape[axis] else () for axis, n in enumerate(value.shape))
        for name, value in operands.items()
    }
    summed = job.class_shards + tuple(name for axis in job.sum_axes for name in layout[axis])
    if "positives" in operands:
        layouts["positives"] = (*layouts["positives"][:-1], ())
        job = dataclasses.replace(job, class_shards=layout[-1])
    elif job.class_axis is not None:
        job = dataclasses.replace(job, class_shards=job.class_shards + layout[job.class_axis])
    rank = len(shape)
    kept = tuple(() if axis - rank in job.sum_axes else layout[axis] for axis in range(rank))
    return _mesh.on_each_shard(partial(_run_local, job, summed), operands, layouts, kept)


def _run_local(job: Job, summed: tuple[str, ...], operands: Operands) -> Array:
    if "positives" in operands and job.class_shards:
        first = _mesh.first_column(job.class_shards, operands["predictions"].shape[-1])
        operands = operands | {"positives": _mesh.local_columns(operands["positives"], first)}
    loss = differentiable(_dispatch.select(_routes.for_job(job), job.implementation), operands)
    if job.class_axis is not None:
        # The formula has already summed over the class shards.
        summed = tuple(name for name in summed if name not in job.class_shards)
    return lax.psum(loss, summed) if summed else loss


def _common_layout(operands: Operands) -> _mesh.Layout:
    """The predictions' layout, or the labels' when only they are split."""
    predictions = operands["predictions"]
    full_size = (
        v for k, v in operands.items() if v.shape == predictions.shape and k != "positives"
    )
    layouts = map(_mesh.layout_of, (predictions, *full_size))
    return next(filter(any, layouts), _mesh.layout_of(predictions))
