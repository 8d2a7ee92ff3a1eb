"""Keep dropout out of a model that was left in training mode."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
# How many threads need each module out of training mode. The last one to finish puts it back.
_users: Counter[torch.nn.Module] = Counter()


@contextmanager
def without_dropout(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    with _lock:
        held = [module for module in modules if module.training or (_users and module in _users)]
        _users.update(held)
        for module in held:
            module.training = False
    try:
        yield
    finally:
        with _lock:
            _users.subtract(held)
            for module in held:
                if not _users[module]:
                    module.training = True
                    del _users[module]


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout and no gradients, though distilling can turn those on again."""
    with without_dropout(model.modules()), torch.inference_mode(False), torch.no_grad():
        yield
