"""Spread the documents of a build over a Ray cluster, with one model in each worker."""

import dataclasses
import logging
import os
import tempfile
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from kvpack.errors import KvpackError, ModelError, OptionError
from kvpack.extras import require_extra
from kvpack.jobs.folders import FileResult
from kvpack.jobs.worker import Order, Worker
from kvpack.library.sources import Job
from kvpack.progress import Progress
from kvpack.runtime.origin import portable_name

ATTEMPTS = 3  # For a document whose worker dies. It may be the document that kills it.
CORES_PER_WORKER = 8

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DISABLE_IMPORT_WARNING": "1", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# Otherwise Ray finds its own address by opening a socket toward a public DNS server, and listens on that address.
_LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_LOCAL["RAY_worker_niceness"] = "0"  # At Ray's 15, any other busy program would all but stop the build.


class RemoteWorker:
    """Loads the model on first use, so that an error in that reaches the user as it is."""

    def __init__(self, order: Order, threads: int) -> None:
        import torch

        torch.set_num_threads(threads)
        self._order = order
        self._worker: Worker | None = None

    def run(self, job: Job, marker: Path) -> FileResult | KvpackError:
        if not marker.exists():
            return OptionError(f"A worker cannot see {marker.parent}. Use a folder that every node shares.")
        try:
            self._worker = self._worker or Worker(self._order)
        except KvpackError as error:
            return error
        return self._worker.run(job)


def run_on_ray(
    jobs: list[Job], order: Order, address: str, num_workers: int | None, progress: Progress
) -> Generator[tuple[Job, FileResult], None, None]:
    """Each job with its result, as they finish. Workers read and write the files themselves."""
    progress("Starting Ray" if address == "local" else f"Connecting to Ray at {address}", 0, 0)
    # Workers have another working folder.
    loading = {key: portable_name(order.loading[key]) for key in ("name", "adapter") if order.loading[key]}
    order = dataclasses.replace(order, loading=order.loading | loading)
    with _connected(address, num_workers) as ray, _marker(jobs) as marker:
        count, resources = _plan(ray, order, num_workers)
        actor = ray.remote(RemoteWorker).options(max_restarts=-1, **resources)
        everyone = [actor.remote(order, resources["num_cpus"]) for _ in range(min(count, len(jobs)))]
        idle: list[Any] = []
        running: dict[Any, tuple[Any, Job, int]] = {}
        # The largest first, so that no worker is left alone with one at the end.
        waiting = deque((job, 1) for job in sorted(jobs, key=lambda job: -job.size))
        progress(f"Loading the model in {len(everyone)} worker{'s' * (len(everyone) != 1)}", 0, 0)
        try:
            starting = {worker.__ray_ready__.remote(): worker for worker in everyone}
            while waiting or running:
                while waiting and idle:
                    (job, attempt), worker = waiting.popleft(), idle.pop()
                    running[worker.run.remote(_absolute(job), marker)] = worker, job, attempt
                (done,), _ = ray.wait([*running, *starting])
                if done in starting:  # A worker gets a job only once it has a place in the cluster.
                    idle.append(starting.pop(done))
                    continue
                worker, job, attempt = running.pop(done)
                try:
                    result = ray.get(done)
                    idle.append(worker)
                except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                    if isinstance(error, ray.exceptions.ActorDiedError) and error.actor_init_failed:
                        raise ModelError("A worker could not start. Install this kvpack on every node.") from error
                    starting[worker.__ray_ready__.options(max_task_retries=-1).remote()] = worker
                    if attempt < ATTEMPTS:
                        waiting.appendleft((job, attempt + 1))
                        continue
                    problem = (
                        f"{job.name}: its worker died {ATTEMPTS} times. Give it more memory, or use fewer workers."
                    )
                    result = FileResult(job.name, job.pack, "failed", error=problem)
                if isinstance(result, KvpackError):
                    raise result
                yield job, dataclasses.replace(result, path=job.pack)
        finally:
            for worker in everyone:
                ray.kill(worker)


def _absolute(job: Job) -> Job:
    origin = job.origin.absolute() if isinstance(job.origin, Path) else job.origin
    return dataclasses.replace(job, pack=job.pack.absolute(), origin=origin)


@contextmanager
def _marker(jobs: list[Job]) -> Iterator[Path]:
    """A file by which a worker knows that it writes to the user's folder, and not to one of that name on its node."""
    folder = Path(os.path.commonpath([job.pack.absolute().parent for job in jobs]))
    folder = next(each for each in (folder, *folder.parents) if each.is_dir())
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".kvpack-", suffix=".ray") as file:
        yield Path(file.name)


def _plan(ray: Any, order: Order, num_workers: int | None) -> tuple[int, dict[str, int]]:
    """How many workers, and what each reserves."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    cores, gpus = (sum(int(node.get(kind, 0)) for node in nodes) for kind in ("CPU", "GPU"))
    if not cores:
        raise OptionError("This Ray cluster has no node with a CPU for workers. Start one, and try again.")
    if gpus and order.loading["device"] != "cpu":
        return min(num_workers or gpus, gpus), {"num_cpus": 1, "num_gpus": 1}
    smallest = min(int(node["CPU"]) for node in nodes) or 1
    threads = max(1, min(smallest, cores // num_workers if num_workers else min(CORES_PER_WORKER, cores // 2)))
    return min(num_workers or cores, cores // threads), {"num_cpus": threads}


@contextmanager
def _connected(address: str, num_workers: int | None) -> Iterator[Any]:
    require_extra("ray", "--ray")
    is_local = address == "local"
    with mock.patch.dict(os.environ, _QUIET | (_LOCAL if is_local else {})):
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
                with (
                    mock.patch.object(node.Node, "start_api_server"),
                    mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
                ):
                    ray.init(
                        "local",
                        num_cpus=max(os.cpu_count() or 1, num_workers or 1),
                        include_dashboard=False,
                        object_store_memory=200_000_000,
                        _node_ip_address="127.0.0.1",
                        **quiet,
                    )
            else:
                ray.init(address, **quiet)
        except (ConnectionError, ValueError, RuntimeError) as error:
            cause = (str(error).strip().splitlines() or [""])[0]
            raise OptionError(
                f"Cannot reach Ray at {address}: {cause} Check the address, or use --ray local."
            ) from error
        try:
            yield ray
        finally:
            ray.shutdown()
