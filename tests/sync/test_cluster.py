"""Builds on Ray: on this machine, and on two hosts in network namespaces that have no route out."""

import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import torch

import kvpack
from tests.tiny import TEXT

pytest.importorskip("ray")
pytestmark = pytest.mark.slow

HEAD, OTHER, PORT = "10.213.0.1", "10.213.0.2", 6399
# Every process on the two hosts starts with this. As under --ray local, Ray then neither asks the cloud's metadata
# addresses where it runs, nor looks for its own address by way of a public one.
SITE = """
import os
from ray._private import node, services
node.Node.start_api_server = lambda *_, **__: None
services.node_ip_address_from_perspective = lambda address=None: os.environ["OWN_ADDRESS"]
"""
RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_worker_niceness": "0",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "3",
    "OMP_NUM_THREADS": "1",
}


def test_two_ray_workers_match_a_serial_build_though_one_is_killed(model_folder, tmp_path):
    def build(*arguments, **options):
        results = kvpack.build_folder(*arguments, model=str(model_folder), effort="fast", **options)
        return {result.name: result.status for result in results}

    (docs := tmp_path / "docs").mkdir()
    for number in range(6):
        (docs / f"{number}.txt").write_text(f"{number} {TEXT * (2 if number else 12)}")
    (docs / "bad.txt").touch()
    killed, addresses = [], set()

    def kill_a_busy_worker(result):
        deadline = time.monotonic() + 60
        while result.status == "built" and not killed and time.monotonic() < deadline:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    connections = process.net_connections()
                    addresses.update(end.ip for each in connections for end in (each.laddr, each.raddr) if end)
                    if not killed and "ray::RemoteWorker.run" in process.cmdline():
                        process.kill()
                        killed.append(process)

    statuses = build(docs, tmp_path / "spread", ray="local", workers=2, on_result=kill_a_busy_worker)
    assert killed and {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, os.cpu_count() // 2))  # As in each worker. Sums depend on it in their last bits.
    try:
        assert build(docs, tmp_path / "serial") == statuses
    finally:
        torch.set_num_threads(threads)
    spread, serial = (
        [path.read_bytes() for path in kvpack.find_packs(tmp_path / name)] for name in ("spread", "serial")
    )
    assert len(spread) == 6 and spread == serial


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def processes_in(host):
    """Only this test has started any there."""
    for pid in ip("netns", "pids", host).split():
        with suppress(psutil.Error):
            yield (process := psutil.Process(int(pid))), " ".join(process.cmdline())


@pytest.fixture
def hosts():
    """Two hosts that are joined by one cable, with a Ray node of one core on each. They see the same files."""
    names = [f"kvpack-{os.getpid()}-{number}" for number in range(2)]
    if shutil.which("ip") is None or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("It needs iproute2, and the right to make network namespaces.")

    def remove(host):
        for process, _ in processes_in(host):
            with suppress(psutil.Error):
                process.kill()
        ip("netns", "delete", host)

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        stack.callback(remove, names[0])
        ip("netns", "add", names[1])
        stack.callback(remove, names[1])
        ip("link", "add", "cable", "netns", names[0], "type", "veth", "peer", "cable", "netns", names[1])
        environment = os.environ | RAY_SETTINGS | {"RAY_TMPDIR": folder, "HOME": folder, "PYTHONPATH": folder}
        Path(folder, "sitecustomize.py").write_text(SITE)

        def start(host, *arguments):
            command = ["ip", "netns", "exec", host, sys.executable, *map(str, arguments)]
            return subprocess.Popen(command, env=environment | {"OWN_ADDRESS": (HEAD, OTHER)[names.index(host)]})

        roles = [f"--head --port {PORT} --include-dashboard false", f"--address {HEAD}:{PORT}"]
        for host, address, role in zip(names, (HEAD, OTHER), roles, strict=True):
            ip("-n", host, "address", "add", f"{address}/30", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", host, "link", "set", link, "up")
            assert "default" not in ip("-n", host, "route")
            options = f"start {role} --node-ip-address {address} --num-cpus 1 --object-store-memory 100000000"
            assert start(host, "-m", "ray.scripts.scripts", *options.split()).wait(120) == 0
        yield names, start
        logs = [path for path in Path(folder).glob("ray/session_latest/logs/*") if path.is_file()]
        assert logs and not [path.name for path in logs if re.search(rb"8\.8\.8\.8|169\.254\.", path.read_bytes())]


def test_a_host_that_is_cut_off_loses_no_pack_and_replaces_none(hosts, tmp_path, model_folder):
    (head, other), start = hosts
    (docs := tmp_path / "docs").mkdir()
    for number in range(8):
        (docs / f"{number}.txt").write_text(" ".join(f"{number}.{line} {TEXT}" for line in range(6)))

    def build(folder, *options):
        return start(head, "-m", "kvpack", "build", docs, "-o", tmp_path / folder, "-m", model_folder, *options)

    def packs(folder):
        return {path.name: path.read_bytes() for path in kvpack.find_packs(tmp_path / folder)}

    spread, deadline = build("spread", "--ray", f"{HEAD}:{PORT}", "--workers", "2"), time.monotonic() + 240
    while not (busy := [process for process, name in processes_in(other) if "ray::RemoteWorker.run" in name]):
        assert spread.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    busy[0].suspend()  # It goes on only after the build has ended, as the slowest of hosts would.
    ip("-n", other, "link", "set", "cable", "down")
    assert spread.wait(300) == 0
    stamps = {path: path.stat().st_ino for path in kvpack.find_packs(tmp_path / "spread")}
    with suppress(psutil.Error):
        busy[0].resume()
    assert build("serial").wait(300) == 0
    assert len(stamps) == 8 and packs("spread") == packs("serial")
    assert stamps == {path: path.stat().st_ino for path in stamps}
