"""Spread the documents of a build over a Ray cluster, with one model in each worker.

Only the build's own process replaces a pack. A lock on a folder may not hold between machines, and a worker that is cut
off may go on for hours. So a worker leaves its pack under a hidden name, which is new for each attempt.
"""

import logging
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

from kvpack.engines.models import ModelSpec, portable_name
from kvpack.errors import KvpackError, ModelError, OptionError, cause_of
from kvpack.extras import require_extra
from kvpack.format.contents import open_contents
from kvpack.format.guard import draft_beside, unfinished_path
from kvpack.format.header import ModelIdentity, Settings
from kvpack.machine import num_cores
from kvpack.progress import Progress
from kvpack.sync.tasks import FileResult, Task
from kvpack.sync.worker import Worker

ATTEMPTS = 3  # How often a document is tried if its worker dies. The document itself may be the cause.
CORES_PER_WORKER = 8

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DISABLE_IMPORT_WARNING": "1", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# Otherwise Ray finds its own address by opening a socket toward a public DNS server, and listens on that address.
_LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_LOCAL["RAY_worker_niceness"] = "0"  # At Ray's 15, any other busy program would all but stop the build.


class _LostWorkerError(ModelError):
    """The build goes on without this worker, if it has another."""


class RemoteWorker:
    """A Ray actor. It makes its Worker on first use, and returns errors, which Ray would otherwise wrap in its own."""

    def __init__(self, spec: ModelSpec, threads: int) -> None:
        import torch

        torch.set_num_threads(threads)
        self._spec = spec

    @cached_property
    def _worker(self) -> Worker:
        return Worker(self._spec)

    def start(self, settings: Settings, marker: Path) -> ModelIdentity | KvpackError:
        if not marker.exists():
            return OptionError(f"A worker cannot see {marker.parent}. Use a folder that every node shares.")
        try:
            return self._worker.start(settings)
        except KvpackError as error:
            return error

    def run(self, task: Task) -> FileResult | KvpackError:
        try:
            return self._worker.run(task)
        except KvpackError as error:  # Ray has restarted this actor, and it cannot load the model again.
            return error


class Cluster(ExitStack):
    """The workers of one build, with a Worker's start and run_all. The nodes need not see the documents' files."""

    def __init__(
        self, spec: ModelSpec, address: str, num_workers: int | None, packs: Sequence[Path], progress: Progress
    ) -> None:
        super().__init__()
        # Workers have another working folder, so they get absolute paths.
        name, adapter = (each and portable_name(str(each)) for each in (spec.name, spec.adapter))
        self._spec = replace(spec, name=name, adapter=adapter)
        self._address, self._num_workers, self._packs, self._progress = address, num_workers, packs, progress
        self._starting: dict[Any, Any] = {}  # Each worker that is loading its model, by Ray's reference to that call.

    def start(self, settings: Settings) -> ModelIdentity:
        """Returns once the first worker has its model."""
        self._progress("Starting Ray" if self._address == "local" else f"Connecting to Ray at {self._address}", 0, 0)
        self._ray = ray = self.enter_context(_connected(self._address, self._num_workers))
        marker = self.enter_context(_marker(self._packs))
        count, resources = _plan(ray, self._spec, self._num_workers)
        actor = ray.remote(RemoteWorker).options(max_restarts=-1, **resources)
        for _ in range(count := min(count, len(self._packs))):
            self.callback(ray.kill, worker := actor.remote(self._spec, resources["num_cpus"]))
            self._starting[worker.start.remote(settings, marker)] = worker
        self._progress(f"Loading the model in {count} worker{'s' if count > 1 else ''}", 0, 0)
        while True:
            (done,), _ = ray.wait([*self._starting])
            try:
                return self._started(done)
            except _LostWorkerError:
                del self._starting[done]
                if not self._starting:
                    raise

    def run_all(
        self, tasks: Iterable[Task], progress_of: Callable[[Task], Progress]
    ) -> Iterator[tuple[Task, FileResult | KvpackError]]:
        """Each task with its outcome, as they finish. Workers report no progress within a document."""
        ray, fresh = self._ray, ((task, 1) for task in tasks)
        again: deque[tuple[Task, int]] = deque()
        idle: list[Any] = []
        running: dict[Any, tuple[Any, Task, int, Path]] = {}
        while True:
            while idle and (entry := again.popleft() if again else next(fresh, None)):
                (task, attempt), worker = entry, idle.pop()
                guard = replace(task.guard, path=task.path.absolute())
                draft = draft_beside(guard.path)
                self.callback(draft.unlink, missing_ok=True)
                sent = replace(task, guard=guard, draft=draft, is_early=False)
                running[worker.run.remote(sent)] = worker, task, attempt, draft
            if idle and not running:
                return
            (done,), _ = ray.wait([*running, *self._starting])
            if done in self._starting:
                worker = self._starting.pop(done)
                try:
                    self._started(done)
                    idle.append(worker)
                except _LostWorkerError:
                    if not (running or idle or self._starting):
                        raise
                continue
            worker, task, attempt, draft = running.pop(done)
            try:
                outcome = ray.get(done)
                idle.append(worker)
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
                # A call fails at once while Ray restarts the worker, so wait for that without a limit on retries.
                ready = worker.__ray_ready__.options(max_task_retries=-1).remote()
                self._starting[ready] = worker
                if attempt < ATTEMPTS:
                    again.append((task, attempt + 1))
                    continue
                outcome = ModelError(
                    f"{task.name}: its worker died {ATTEMPTS} times. Give it more memory, or use fewer workers."
                )
            if isinstance(outcome, FileResult):
                outcome = _saved(task, draft, outcome)
            elif not os.path.lexists(unfinished_path(task.path)):  # The worker has finished no part.
                task.remove_if_unfitted()
            yield task, outcome

    def _started(self, call: Any) -> Any:
        """The result of a call that starts a worker. An error of kvpack's own would be the same in every worker."""
        try:
            outcome = self._ray.get(call)
        except (self._ray.exceptions.RayActorError, self._ray.exceptions.OutOfMemoryError) as error:
            raise _LostWorkerError(
                "A worker could not start. Install this kvpack on every node, and check that the model fits there."
            ) from error
        if isinstance(outcome, KvpackError):
            raise outcome
        return outcome


def _saved(task: Task, draft: Path, result: FileResult) -> FileResult | KvpackError:
    """Put a worker's pack in its place. That reads and checks all of it, as it may have crossed a network."""
    try:
        task.save(open_contents(draft))
        return replace(result, path=task.path, bytes=task.path.stat().st_size)
    except KvpackError as error:
        return error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _marker(packs: Sequence[Path]) -> Iterator[Path]:
    """A file by which a worker knows that it writes to the user's folder, and not to one of that name on its node."""
    folder = Path(os.path.commonpath([pack.absolute().parent for pack in packs]))
    folder = next(each for each in (folder, *folder.parents) if each.is_dir())
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".kvpack-", suffix=".ray") as file:
        yield Path(file.name)


def _plan(ray: Any, spec: ModelSpec, num_workers: int | None) -> tuple[int, dict[str, int]]:
    """The number of workers, and the resources that each reserves."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    cores, gpus = (sum(int(node.get(kind, 0)) for node in nodes) for kind in ("CPU", "GPU"))
    if not cores:
        raise OptionError("This Ray cluster has no node with a CPU for workers. Start one, and try again.")
    if gpus and spec.device != "cpu":
        return min(num_workers or gpus, gpus), {"num_cpus": 1, "num_gpus": 1}
    smallest = min(int(node["CPU"]) for node in nodes) or 1
    threads = max(1, min(smallest, cores // num_workers if num_workers else min(CORES_PER_WORKER, cores // 2)))
    return min(num_workers or cores, cores // threads), {"num_cpus": threads}


@contextmanager
def _connected(address: str, num_workers: int | None) -> Iterator[Any]:
    require_extra("ray", "--ray")
    is_local = address == "local"
    with patch.dict(os.environ, _QUIET | (_LOCAL if is_local else {})):
        import ray
        from ray._private import node, ray_constants

        if ray.is_initialized():  # The caller's own connection.
            yield ray
            return
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if is_local:
                # Even without dashboard or usage statistics, Ray 2.61 starts a server that asks the cloud providers'
                # metadata addresses where it runs. No setting stops that, and a build does not need the server.
                # patch.object raises if a new Ray has no such name, so Ray never starts without these replacements.
                with (
                    patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None),
                    patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
                ):
                    ray.init(
                        "local",
                        num_cpus=max(num_cores(), num_workers or 1),
                        include_dashboard=False,
                        object_store_memory=200_000_000,
                        _node_ip_address="127.0.0.1",
                        **quiet,
                    )
            else:
                ray.init(address, **quiet)
        except (ConnectionError, ValueError, RuntimeError) as error:
            cause = cause_of(error)
            raise OptionError(
                f"Cannot reach Ray at {address}: {cause}. Check the address, or use --ray local."
            ) from error
        try:
            yield ray
        finally:
            ray.shutdown()
