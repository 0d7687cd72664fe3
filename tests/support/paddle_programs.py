"""Paddle files for tests: those that paddlepaddle exported, and small ones written here."""

import struct

import numpy as np

from lite_mlu.frontends.paddle.messages import DATA_TYPES, message_class
from support.graphs import ROOT

CODES = {dtype: code for code, dtype in DATA_TYPES.items()}
EXPORTS = {
    form: np.load(ROOT / "tests" / "data" / f"paddle_{form}.npz") for form in ("pdmodel", "pir")
}
EXPORTED = [
    (form, case)
    for form, entries in EXPORTS.items()
    for case in dict.fromkeys(name.split("/")[0] for name in entries)
]
KERNEL = "__@kernel_type_attr@__"


def unpack(form, case, folder):
    """Write an exported model into a folder. Return its feeds and paddlepaddle's outputs."""
    entries = {
        name.split("/")[1]: EXPORTS[form][name]
        for name in EXPORTS[form]
        if name.startswith(f"{case}/")
    }
    for name in (name for name in entries if name.startswith("model")):
        (folder / name).write_bytes(entries[name].tobytes())
    return {"x": entries["x"]}, [value for name, value in entries.items() if name.startswith("out")]


def tensor_bytes(array):
    description = message_class("Tensor")(
        data_type=CODES[array.dtype], dims=array.shape
    ).SerializeToString()
    return struct.pack("<IQIi", 0, 0, 0, len(description)) + description + array.tobytes()


class Program:
    """A ProgramDesc with the input `x`. In `add`, capitalized names and arrays are inputs."""

    def __init__(self, x):
        self.feeds, self.weights, self.message = {"x": x}, {}, message_class("Program")()
        self.block = self.message.blocks.add()
        self.declare("x", x, (-1, *x.shape[1:]))
        self.add("feed", out="x", col=0)

    def declare(self, name, array, dims):
        variable = self.block.vars.add(name=name, persistable=name in self.weights)
        variable.type.kind = 7
        variable.type.dense.tensor.data_type = CODES[array.dtype]
        variable.type.dense.tensor.dims.extend(dims)

    def weight(self, array):
        name = f"w{len(self.weights)}"
        self.weights[name] = array
        self.declare(name, array, array.shape)
        return name

    def add(self, kind, out=None, slot="Out", **values):
        op, out = self.block.ops.add(type=kind), out or f"{kind}_{len(self.block.ops)}"
        op.outputs.add(name=slot, variables=[out])
        for name, value in values.items():
            if name[0].isupper() and isinstance(value, str | np.ndarray):
                op.inputs.add(
                    name=name, variables=[value if isinstance(value, str) else self.weight(value)]
                )
                continue
            fields = {int: (0, "i"), float: (1, "f"), str: (2, "s"), bool: (6, "b")}
            lists = {int: (3, "ints"), float: (4, "floats")}
            number, field = (
                lists[type(value[0])] if isinstance(value, list) else fields[type(value)]
            )
            op.attrs.add(
                name=name, type=number, **{field: value.encode() if number == 2 else value}
            )
        return out

    def write(self, folder, *outputs, program="model.pdmodel", parameters="model.pdiparams"):
        """With `parameters=None`, each weight gets a file of its own."""
        for column, name in enumerate(outputs):
            self.add("fetch", out="fetch", X=name, col=column)
        (folder / program).write_bytes(self.message.SerializeToString())
        chunks = {name: tensor_bytes(array) for name, array in sorted(self.weights.items())}
        for name, data in (
            {parameters: b"".join(chunks.values())} if parameters else chunks
        ).items():
            (folder / name).write_bytes(data)
        return folder
