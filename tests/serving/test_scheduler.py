import queue
import threading

import pytest

import kvpack
from kvpack.ask.options import Options
from kvpack.engines.transformers.engine import TransformersEngine
from kvpack.engines.transformers.placement import ModelPlacer
from kvpack.serving.access import Caller, Grant, Names
from kvpack.serving.limits import Limits, RefusalError
from kvpack.serving.planning import Job
from kvpack.serving.protocol import Completion
from kvpack.serving.scheduler import Scheduler


def job_for(model, grant, on_answer):
    completion = Completion(model, Options(messages=[{"role": "user", "content": "Why?"}], max_new_tokens=3))
    return Job(completion, grant, lambda event: isinstance(event, kvpack.Answer) and on_answer())


def test_others_are_answered_while_a_cold_pack_loads(pack, exact, model, tokenizer, tmp_path, monkeypatch):
    pack.save(tmp_path / "warm.safetensors")
    exact.save(tmp_path / "cold.safetensors")
    library, answers = kvpack.Library(tmp_path), queue.Queue()
    scheduler = Scheduler(TransformersEngine(model, tokenizer), Limits(), library._cache, 0)
    place, is_loading, may_load = ModelPlacer.place, threading.Event(), threading.Event()

    def submit(name):
        scheduler.submit(job_for(name, Grant(Caller("anyone"), Names(library, tmp_path)), lambda: answers.put(name)))

    threading.Thread(target=scheduler.run).start()
    try:
        submit("warm")
        assert answers.get(timeout=30) == "warm"
        monkeypatch.setattr(
            ModelPlacer, "place", lambda *call: is_loading.set() or (may_load.wait(30) and place(*call))
        )
        submit("cold")
        assert is_loading.wait(30)
        submit("warm")
        assert answers.get(timeout=20) == "warm"
        may_load.set()
        assert answers.get(timeout=30) == "cold"
    finally:
        may_load.set()
        scheduler.close()


def test_one_key_cannot_take_every_place_and_another_goes_first(pack, model, tokenizer, tmp_path):
    pack.save(tmp_path / "a.safetensors")
    library, ended = kvpack.Library(tmp_path), queue.Queue()
    limits, names = Limits(max_batch=1, max_queue=7), Names(library, tmp_path)
    scheduler = Scheduler(TransformersEngine(model, tokenizer), limits, library._cache, 0)

    def submit(caller):
        scheduler.submit(job_for("a", Grant(Caller(caller), names, is_shared=True), lambda: ended.put(caller)))

    try:
        for _ in range(4):
            submit("greedy")
        with pytest.raises(RefusalError, match="its share"):
            submit("greedy")
        submit("modest")
        scheduler._planning.submit(int).result()
        threading.Thread(target=scheduler.run).start()
        assert [ended.get(timeout=30) for _ in range(5)].index("modest") <= 1
    finally:
        scheduler.close()
