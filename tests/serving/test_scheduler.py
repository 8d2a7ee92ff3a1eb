import queue
import threading

import pytest

import kvpack
from kvpack.ask.options import Options
from kvpack.engines.transformers.engine import TransformersEngine
from kvpack.engines.transformers.placement import ModelPlacer
from kvpack.serving.conversations import Conversations
from kvpack.serving.limits import Limits
from kvpack.serving.names import Names
from kvpack.serving.requests import Completion, RefusalError
from kvpack.serving.scheduler import Job, Scheduler


def test_others_are_answered_while_a_cold_pack_loads(pack, exact, model, tokenizer, tmp_path, monkeypatch):
    pack.save(tmp_path / "warm.safetensors")
    exact.save(tmp_path / "cold.safetensors")
    library, answers = kvpack.Library(tmp_path), queue.Queue()
    scheduler = Scheduler(library.part_source.cache, Conversations(0), TransformersEngine(model, tokenizer), Limits())
    place, is_loading, may_load = ModelPlacer.place, threading.Event(), threading.Event()

    def submit(name):
        completion = Completion(
            name, Options(messages=[{"role": "user", "content": "Why?"}], max_new_tokens=3), False, False
        )
        scheduler.submit(
            Job(
                completion,
                lambda event: isinstance(event, kvpack.Answer) and answers.put(name),
                Names(library, tmp_path),
            )
        )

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
    scheduler = Scheduler(library.part_source.cache, Conversations(0), TransformersEngine(model, tokenizer), limits)

    def submit(caller):
        options = Options(messages=[{"role": "user", "content": "Why?"}], max_new_tokens=2)
        job = Job(
            Completion("a", options, False, False),
            lambda event: isinstance(event, kvpack.Answer) and ended.put(caller),
            names,
            caller,
        )
        scheduler.submit(job, is_shared=True)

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
