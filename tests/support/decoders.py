"""Small ONNX decoders, whose masks are written in the many ways that exporters have."""

import json

import numpy as np
from onnx import TensorProto

from support.graphs import ROOT, Net, floats

DECODERS = ROOT / "tests" / "data" / "decoders"
HEADS, DEPTH, WORDS = 2, 4, 11
WIDTH = HEADS * DEPTH
ZERO, ONE = np.int64(0), np.int64(1)


class Export(Net):
    """`visible` gives the mask from this net, and `attend` may change all of the attention."""

    def __init__(self, visible, attend=None, layers=1, opset=23):
        super().__init__(opset)
        names = "input_ids", "attention_mask", "position_ids"
        self.ids, self.mask, self.positions = (self.input(np.ones((1, 1), int), n) for n in names)
        empty, declared = floats(1, HEADS, 0, DEPTH), [None, HEADS, None, DEPTH]
        entries = [f"{layer}.{role}" for layer in range(layers) for role in ("key", "value")]
        pasts = [self.input(empty, f"past_key_values.{entry}", declared) for entry in entries]
        self.past = self.size(pasts[0], 2)
        self.total = self.Add(self.past, self.size(self.ids, 1))
        self.keys = self.Range(ZERO, self.total, ONE)
        self.queries = self.Unsqueeze(self.Range(self.past, self.total, ONE), [1])
        x = self.Gather(floats(WORDS, WIDTH), self.ids)
        x = self.Add(x, self.Sin(self.Cast(self.Unsqueeze(self.positions, [2]), to=1)))
        seen = visible(self)
        self.results = ["logits", *(f"present.{entry}" for entry in entries)]
        for layer in range(layers):
            q, k, v = (self.in_heads(x) for _ in "qkv")
            caches = slice(2 * layer, 2 * layer + 2)
            mixed = (attend or written_out)(
                self, q, k, v, pasts[caches], self.results[1:][caches], seen
            )
            x = self.Add(x, self.Reshape(self.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH]))
        self.named("logits", self.MatMul(x, floats(WIDTH, WORDS)))

    def size(self, x, axis):
        return self.Gather(self.Shape(x), np.int64(axis))

    def named(self, name, x):
        assert self.nodes[-1].output == [x]
        self.nodes[-1].output[0] = name
        return name

    def in_heads(self, x):
        projected = self.MatMul(x, floats(WIDTH, WIDTH, seed=len(self.weights)) / 3)
        return self.Transpose(self.Reshape(projected, [0, 0, HEADS, DEPTH]), perm=[0, 2, 1, 3])

    def cached(self, pasts, presents, *news):
        entries = zip(pasts, presents, news, strict=True)
        return [self.named(out, self.Concat(past, new, axis=2)) for past, out, new in entries]

    @property
    def causal(self):
        return self.LessOrEqual(self.keys, self.queries)

    @property
    def kept(self):
        return self.Unsqueeze(self.Cast(self.mask, to=TensorProto.BOOL), [1, 2])

    def proto(self):
        return self.model(*self.results)


def written_out(net, q, k, v, pasts, presents, seen, adjust=None, normalize=None):
    k, v = net.cached(pasts, presents, k, v)
    scores = net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))
    scores = net.Where(seen, adjust(net, scores) if adjust else scores, np.float32(-1e30))
    return net.MatMul(normalize(net, scores) if normalize else net.Softmax(scores), v)


def feeds_at(model, past, new, batch=2, seed=0):
    """With a random cache, and a mask that hides some of it."""
    random = np.random.default_rng([seed, past, new])
    mask = random.random((batch, past + new)) > 0.2
    mask[:, past:] = True
    feeds = {
        "input_ids": random.integers(0, WORDS, (batch, new)),
        "attention_mask": mask.astype(np.int64),
        "position_ids": np.tile(np.arange(past, past + new), (batch, 1)),
    }
    for spec in model.inputs[3:]:
        shape = batch, spec.shape[1], past, spec.shape[3]
        feeds[spec.name] = random.standard_normal(shape).astype(spec.dtype)
    return feeds


def changed(folder, kind="llama", **settings):
    """A folder with only a config.json."""
    config = json.loads((DECODERS / kind / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config), "utf-8-sig")
    return folder
