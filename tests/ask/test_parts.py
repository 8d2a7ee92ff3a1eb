"""The cache of loaded parts."""

import gc
import subprocess
import sys
import weakref

import kvpack
from kvpack.ask.parts import PartCache


def held(cache):
    return "".join(key for key in "abcd" if key in cache)


def test_the_least_recently_used_part_is_evicted_before_the_next_is_loaded():
    cache = PartCache(max_bytes=20)
    for key in "aba":
        cache.get(key, "float32", 10, object)
    assert cache.get("c", "float32", 10, lambda: held(cache)) == "a"
    assert (held(cache), cache.num_bytes, cache.num_loads) == ("ac", 20, 3)


def test_a_reserved_part_is_not_evicted_until_it_is_released():
    cache = PartCache(max_bytes=20)
    assert cache.reserve({"a": 10}) and not cache.reserve({"d": 11})
    for key in "abc":
        cache.get(key, "float32", 10, object)
    assert held(cache) == "ac"
    cache.release({"a": 10})
    cache.get("d", "float32", 30, object)
    assert held(cache) == "d"


def test_a_dropped_pack_frees_its_slots_without_the_garbage_collector(pack_path):
    pack = kvpack.load(pack_path)
    assert pack.search("ferry") and not pack.declines("Who is the captain?")
    cache = weakref.ref(pack._cache)
    gc.disable()
    try:
        del pack
        assert cache() is None
    finally:
        gc.enable()


def test_searching_a_library_does_not_import_the_slow_code_that_reads_slots(pack_path):
    script = "import sys, kvpack; assert kvpack.Library(sys.argv[1]).search('ferry') and 'ml_dtypes' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, pack_path.parent], check=True)
