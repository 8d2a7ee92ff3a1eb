"""What a build does with its workers' outcomes. A stand-in for Ray runs each call in this process, when it is read."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kvpack
from kvpack.compact import building
from kvpack.sync import cluster
from tests.sync.conftest import write
from tests.tiny import TEXT

OPTIONS = {"ray": "local", "workers": 2, "effort": "fast"}
A = Path("docs/a.txt.safetensors")


class ActorError(Exception):
    pass


@pytest.fixture(autouse=True)
def ray(loaded, monkeypatch):
    def actor(*arguments):
        worker = cluster.RemoteWorker(*arguments)
        calls = {name: SimpleNamespace(remote=partial(partial, getattr(worker, name))) for name in ("start", "run")}
        return SimpleNamespace(**calls)

    ray = SimpleNamespace(
        nodes=lambda: [{"Alive": True, "Resources": {"CPU": 2}}],
        remote=lambda _: SimpleNamespace(options=lambda **_: SimpleNamespace(remote=actor)),
        wait=lambda calls: (calls[:1], calls[1:]),
        get=lambda call: call(),
        kill=lambda _: None,
        exceptions=SimpleNamespace(RayActorError=ActorError, OutOfMemoryError=MemoryError),
    )
    monkeypatch.setattr(cluster, "_connected", lambda *_: nullcontext(ray))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    write({"docs/a.txt": TEXT, "docs/b.txt": "Zebras graze."})


def statuses(**options):
    return [result.status for result in kvpack.build_folder("docs", **OPTIONS, **options)]


def test_a_worker_leaves_the_pack_to_the_build(monkeypatch):
    def run(self, task):
        before, result = task.path.read_bytes(), own(self, task)
        assert task.path.read_bytes() == before
        return result

    own = cluster.RemoteWorker.run
    monkeypatch.setattr(cluster.RemoteWorker, "run", run)
    result, _ = kvpack.build_folder("docs", **OPTIONS)
    assert (result.status, result.path, result.bytes) == ("built", A, A.stat().st_size)
    assert not kvpack.read_header(A).num_pending and not list(Path("docs").glob("*.tmp"))


def test_a_new_document_that_fails_leaves_no_pack():
    assert statuses(max_size=100) == ["failed", "failed"]
    assert not list(kvpack.find_packs("docs"))


def test_a_document_that_fails_later_keeps_its_pack_and_its_finished_parts(monkeypatch):
    def fit(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise kvpack.ModelError("Out of memory.")
        return own(*arguments)

    own, calls = building._build_part, []
    monkeypatch.setattr(building, "_build_part", fit)
    assert statuses(part_tokens=100) == ["failed", "built"] and A.exists()
    assert kvpack.build_folder("docs", **OPTIONS)[0].kept_parts == 1


def test_a_build_ends_only_if_no_worker_starts(monkeypatch):
    def start(*arguments):
        if are_lost.pop(0):
            raise ActorError
        return own(*arguments)

    own, are_lost = cluster.RemoteWorker.start, [True, True]
    monkeypatch.setattr(cluster.RemoteWorker, "start", start)
    with pytest.raises(kvpack.ModelError, match="could not start"):
        statuses()
    are_lost += [True, False, False]  # The stand-in runs the second worker's call each time that it is read.
    assert statuses() == ["built", "built"]
