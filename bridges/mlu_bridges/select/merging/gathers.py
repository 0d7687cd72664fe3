"""A gather of rows as the loads of a kernel that reads them, so that they are never copied."""

from dataclasses import replace

from mlu_bridges.kernel import ir
from mlu_bridges.kernel.collapse import collapse
from mlu_bridges.kernel.launch import Launch
from mlu_sim.isa.notation import Name


def gathering(gather: Launch, reader: Launch) -> Launch | None:
    """Not for plain products, since a cluster cannot share what it gathers."""
    kernel, picking = reader.kernel, collapse(gather.kernel)
    if (kernel.products and not kernel.listed) or kernel.exchanges or len(picking.axes) != 2:
        return None
    (stage,) = picking.stages
    assert isinstance(stage, ir.Gather)
    indices, source, rows = map(picking.tensor, (stage.indices, stage.source, stage.out))
    width = picking.axes[1].size
    if (indices.strides, source.strides, rows.strides) != ((1,), (0, 1), (width, 1)):
        return None
    read = reader.only_tensor_at(gather.addresses[rows.name])
    if read is None or not _sees_rows(read, kernel, rows):
        return None
    along_rows = [place for place, stride in enumerate(read.strides) if stride >= width]
    picks = replace(
        indices,
        name=Name(f"{read.name}_indices"),
        dims=tuple(read.dims[place] for place in along_rows),
        shape=tuple(read.shape[place] for place in along_rows),
        strides=tuple(read.strides[place] // width for place in along_rows),
    )
    picked = replace(
        read,
        strides=tuple(stride % width for stride in read.strides),
        indices=picks.name,
        index_count=stage.count,
        index_stride=stage.stride,
    )
    tensors = [picks, *(picked if own is read else own for own in kernel.tensors)]
    sources = {picks.name: gather.addresses[indices.name], read.name: gather.addresses[source.name]}
    both = replace(
        reader, kernel=kernel.with_tensors(tensors), addresses={**reader.addresses, **sources}
    )
    return both.standing_for(gather, reader)


def _sees_rows(read: ir.Tensor, kernel: ir.Kernel, rows: ir.Tensor) -> bool:
    """Whether it is loaded with no padding, and each dim goes from row to row or along one."""
    count, width = rows.shape
    is_listed = any(dim.within for dim in read.dims)
    is_gathered = read.indices or read.name in kernel.gathered_from
    if is_gathered or (kernel.overhangs(read) and not is_listed):
        return False
    reaches = [
        ((size - 1) * step, step) for size, step in zip(read.shape, read.strides, strict=True)
    ]
    along_one = sum(reach for reach, step in reaches if step % width)
    in_all = sum(reach for reach, _ in reaches)
    return min(read.strides, default=0) > 0 and along_one < width and in_all < count * width
