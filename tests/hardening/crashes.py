"""Kill builds, appends and index updates at seeded moments, fill the disk, and race. Run it as a process of its own.

Each trial is a fork, which spares it the import of torch. python -m tests.hardening.crashes FOLDER TRIALS
"""

import os
import random
import resource
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch

import kvpack
from kvpack.format.guard import Guard
from kvpack.sync import worker
from tests.tiny import TEXT, tiny_model, tiny_tokenizer

NEW = "Wombats dig under the pier."


def start(work):
    if pid := os.fork():
        return pid
    try:
        os._exit(work() or 0)
    except BaseException:
        traceback.print_exc()
        os._exit(99)


def finish(pid):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status != 99
    return status


def die_in(seconds):
    signal.setitimer(signal.ITIMER_REAL, seconds + 1e-6)  # Unhandled, SIGALRM ends a process as SIGKILL does.


def main(root, num_trials):
    torch.set_num_threads(1)
    for each in (tiny_model(), tiny_tokenizer()):
        each.save_pretrained(root / "model")
    loaded = kvpack.load_model(root / "model")
    kvpack.Pack.load_model = lambda *args, **kwargs: loaded
    worker.load_tokenizer = lambda *args: (loaded[0].config, loaded[1])
    worker.load_weights = lambda *args, **kwargs: loaded[0]
    old, new = (kvpack.build(*loaded, text, effort="fast") for text in (TEXT, NEW))
    docs, packs = root / "docs", root / "packs"
    path = packs / "a.txt.safetensors"
    docs.mkdir()
    for name in "ab":
        (docs / f"{name}.txt").write_text(NEW)
    anew = {"effort": "fast", "force": True, "discard": True}
    actions = {
        "build": lambda: kvpack.build_file(docs / "a.txt", path, effort="fast") and 0,
        "append": lambda: kvpack.append_file(path, docs / "a.txt") and 0,
        "folder": lambda: any(each.error for each in kvpack.build_folder(docs, packs, **anew)),
        "index": lambda: kvpack.Library(packs) and 0,
    }

    def reset(name):
        shutil.rmtree(packs, ignore_errors=True)
        packs.mkdir()
        old.save(path)
        finish(start(actions["index"]))
        if name == "index":
            new.save(path)

    def check():
        texts = {}
        for each in packs.glob("*.safetensors"):
            kvpack.load(each).verify()
            texts[each] = kvpack.read_document(each).text
        assert texts[path] in (TEXT, NEW, f"{TEXT}\n\n{NEW}")
        library = kvpack.Library(packs)
        for word in ("Wombats", "ferry"):
            assert {hit.path for hit in library.search(word)} == {each for each in texts if word in texts[each]}
        return texts[path] != TEXT

    def killed(name, rng, seconds):
        if name == "index" or rng.random() < 0.3:
            die_in(rng.uniform(0, seconds))
        else:  # Saving is a small part of the time, and the only one at which a pack is touched.
            write = Guard.write
            Guard.write = lambda *args, **kwargs: die_in(rng.uniform(0, 0.004)) or write(*args, **kwargs)
        actions[name]()

    def cramped(name, size):
        sys.dont_write_bytecode = True  # The limit would cut bytecode files short, and break later imports.
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))  # A write past it fails, as on a full disk.
        with suppress(kvpack.PackError):
            actions[name]()

    outcomes = Counter()
    for name, action in actions.items():
        reset(name)
        began = time.perf_counter()
        assert finish(start(action)) == 0
        seconds = time.perf_counter() - began
        for seed in range(num_trials):
            reset(name)
            status = finish(start(lambda: killed(name, random.Random(seed), seconds)))  # noqa: B023
            outcomes[name, "killed" if status else "ended", "new" if finish(start(check)) else "old"] += 1
        for size in (0, 2000, 4000):
            reset(name)
            finish(start(lambda: cramped(name, size)))  # noqa: B023
            assert finish(start(check)) == (name == "index") and not list(packs.glob(".kvpack-*"))
    for _ in range(max(1, num_trials // 10)):
        reset("folder")
        assert [*map(finish, [start(actions[name]) for name in ("folder", "folder", "index", "index")])] == [0] * 4
        assert finish(start(check))
    print(sorted(outcomes.items()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
