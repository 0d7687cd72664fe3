from mlu_bridges.kernel.text import parse_kernel
from mlu_bridges.tiling.cache import TilingCache
from mlu_sim.chip import load_chip

KEY = "question", parse_kernel('axis a, 8, "rows"')


def test_what_was_found_is_recalled_only_for_the_same_chip(tmp_path, monkeypatch):
    monkeypatch.setenv("LITE_MLU_CACHE", str(tmp_path))
    monkeypatch.setattr("mlu_bridges.tiling.cache._FILES", 1)
    first, other = load_chip("mlu370"), load_chip("mlu370", {"dram.latency": 7})
    cache = TilingCache(first)
    assert cache.get(*KEY, lambda: 0) == 0
    cache.save()
    assert TilingCache(first).get(*KEY, lambda: "searched again") == 0
    assert TilingCache(other).get(*KEY, lambda: "searched again") == "searched again"
