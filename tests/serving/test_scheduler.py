import queue
import threading

import kvpack
from kvpack.asking import parts
from kvpack.asking.options import Options
from kvpack.engines.transformers.engine import Engine
from kvpack.serving.limits import Limits
from kvpack.serving.names import Names
from kvpack.serving.requests import Completion
from kvpack.serving.scheduler import Job, Scheduler


def test_others_are_answered_while_a_cold_pack_loads(pack, exact, model, tokenizer, tmp_path, monkeypatch):
    pack.save(tmp_path / "warm.safetensors")
    exact.save(tmp_path / "cold.safetensors")
    library, answers = kvpack.Library(tmp_path), queue.Queue()
    scheduler = Scheduler(library, Names(library, tmp_path), Engine(model, tokenizer), Limits())
    place, is_loading, may_load = parts.place_part, threading.Event(), threading.Event()

    def submit(name):
        completion = Completion(
            name, Options(messages=[{"role": "user", "content": "Why?"}], max_new_tokens=3), False, False
        )
        scheduler.submit(Job(completion, lambda event: isinstance(event, kvpack.Answer) and answers.put(name)))

    threading.Thread(target=scheduler.run).start()
    try:
        submit("warm")
        assert answers.get(timeout=30) == "warm"
        monkeypatch.setattr(parts, "place_part", lambda *call: is_loading.set() or (may_load.wait(30) and place(*call)))
        submit("cold")
        assert is_loading.wait(30)
        submit("warm")
        assert answers.get(timeout=20) == "warm"
        may_load.set()
        assert answers.get(timeout=30) == "cold"
    finally:
        may_load.set()
        scheduler.close()
