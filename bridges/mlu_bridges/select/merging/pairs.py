"""An expert's gate and the product that it multiplies, as one kernel that reads their rows once."""

from dataclasses import replace

from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import TABLE, Launch
from mlu_sim.isa.notation import Name


def paired(first: Launch, second: Launch) -> Launch | None:
    """Their sums are not cut, so a core's rows stay while it goes through the columns."""
    one, two = first.kernel, second.kernel
    is_alike = one.axes == two.axes and first.addresses[TABLE] == second.addresses.get(TABLE)
    if not (is_alike and one.may_take_whole_sums and two.may_take_whole_sums):
        return None
    names = {own.name: _twin_in(first, own, second) or Name(f"{own.name}_2") for own in two.tensors}
    names |= {own.name: Name(f"{own.name}_2") for own in two.buffers}
    gate = one.tensor(one.stages[-1].out)
    added = [own for own in two.tensors if names[own.name] not in one.operand]
    still_loaded = {second.addresses[own.name].memory for own in added}
    shares_rows = names[two.products[0].x] == one.products[0].x
    if not shares_rows or first.addresses[gate.name].memory in still_loaded:
        return None
    kernel = ir.Kernel(
        axes=tuple(replace(own, role="whole") if own.role == "sum" else own for own in one.axes),
        tensors=(
            *(own for own in one.tensors if own is not gate),
            *(replace(own, name=names[own.name]) for own in added),
        ),
        buffers=(
            *one.buffers,
            ir.Buffer(gate.name, gate.dtype, gate.dims),
            *(replace(own, name=names[own.name]) for own in two.buffers),
        ),
        body=(
            *one.stages,
            *(own.renamed(lambda name: names.get(name, name)) for own in two.stages),
        ),
    )
    addresses = {name: own for name, own in first.addresses.items() if name != gate.name}
    addresses |= {names[own.name]: second.addresses[own.name] for own in added}
    assert first.useful_macs is not None and second.useful_macs is not None
    macs = first.useful_macs + second.useful_macs
    return replace(first, kernel=kernel, addresses=addresses, useful_macs=macs).standing_for(
        first, second
    )


def _twin_in(launch: Launch, tensor: ir.Tensor, other: Launch) -> Name | None:
    """The launch's name for a tensor of the other."""
    address = other.addresses[tensor.name]
    same_place = (own for own in launch.kernel.tensors if launch.addresses[own.name] == address)
    return next((own.name for own in same_place if replace(tensor, name=own.name) == own), None)
