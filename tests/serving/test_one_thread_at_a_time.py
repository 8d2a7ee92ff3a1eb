"""MPS takes one thread at a time. Here the CPU stands in for it, and each operation on a tensor is watched."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import kvpack
from kvpack.ask.options import Options
from kvpack.engines.transformers import devices
from kvpack.serving.access import Caller, Grant, Names
from kvpack.serving.limits import Limits
from kvpack.serving.planning import Job
from kvpack.serving.protocol import Completion
from kvpack.serving.scheduler import Scheduler

SHORT = {"max_new_tokens": 2}
WAYS = [{}, {"top_k": 2}, {"exact": True}, {"all_parts": True}, {"temperature": 1.0, "seed": 1}]


class Watch(TorchDispatchMode):
    def __init__(self, unlocked):
        super().__init__()
        self.unlocked = unlocked

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not devices._mps_lock._is_owned():
            self.unlocked.add(str(operation))
        return operation(*args, **kwargs or {})


@pytest.fixture
def library(pack, exact, tmp_path, monkeypatch):
    pack.save(tmp_path / "a.safetensors")
    exact.save(tmp_path / "b.safetensors")
    monkeypatch.setenv("KVPACK_KERNELS", "gpu")
    monkeypatch.setattr("kvpack.ask.planning.NOTE_TOKENS", 2)
    monkeypatch.setattr("kvpack.engines.transformers.engine.lock_of", lambda device: devices._mps_lock)
    return kvpack.Library(tmp_path)


@pytest.mark.parametrize("options", WAYS)
def test_a_session_holds_the_lock_for_every_operation(library, model, tokenizer, options):
    with Watch(unlocked := set()):
        session = kvpack.Session(library, model, tokenizer)
        session.ask_many(["The captain?", "The ferry?"], **options, **SHORT)
        session.prepare("The captain?")
    assert not unlocked


def test_a_chat_holds_it(library, model, tokenizer):
    with Watch(unlocked := set()):
        chat = kvpack.Session(library, model, tokenizer).chat(max_live_tokens=0, effort="fast", **SHORT)
        for question in ("The captain?", "The ferry?"):
            chat.ask(question)
    assert not unlocked


def test_a_stream_that_is_left_unread_holds_up_no_other_thread(library, model, tokenizer):
    session = kvpack.Session(library, model, tokenizer)
    stream = session.stream("The captain?")
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(devices._mps_lock.acquire, blocking=False).result()
        pool.submit(devices._mps_lock.release).result()


def test_every_thread_of_the_server_holds_it(library, model, tokenizer, tmp_path, monkeypatch):
    def watched(thread):
        with Watch(unlocked):
            run(thread)

    unlocked, run, ended = set(), threading.Thread.run, queue.Queue()
    monkeypatch.setattr(threading.Thread, "run", watched)
    engine = kvpack.Session(library, model, tokenizer).engine
    scheduler = Scheduler(engine, Limits(), library._cache, 10**8)
    (decoding := threading.Thread(target=scheduler.run)).start()
    first = [{"role": "user", "content": "The captain?"}]
    try:
        for options in WAYS:
            for messages in (first, [*first, {"role": "assistant", "content": "So."}, *first]):
                completion = Completion("library", Options(messages=messages, **options, **SHORT))
                scheduler.submit(Job(completion, Grant(Caller("anyone"), Names(library, tmp_path)), ended.put))
                while not isinstance(event := ended.get(timeout=60), kvpack.Answer):
                    assert not isinstance(event, BaseException)
    finally:
        scheduler.close()
        decoding.join()
    assert not unlocked
