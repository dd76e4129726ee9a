"""A Ray cluster whose nodes each have a network namespace and an object store of their own."""

import json
import logging
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import psutil
import pytest
import ray
from ray._common.utils import reset_ray_address
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

from tests.support.processes import BIN, wait_until

HEAD = "10.77.0.1"
ADDRESS = f"{HEAD}:6390"
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "GLOO_SOCKET_IFNAME": "eth0",
    "PATH": f"{BIN}:{os.environ['PATH']}",
}
QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 5000,
    "health_check_failure_threshold": 3,
}
START = [
    BIN / "ray",
    "start",
    "--block",
    "--disable-usage-stats",
    "--object-store-memory=400000000",
]


def ip(words, check=True):
    return subprocess.run(["ip", *words.split()], check=check, capture_output=True).stdout


def kill_tree(process):
    with suppress(psutil.Error):
        family = [*psutil.Process(process.pid).children(recursive=True), process]
        for member in family:
            with suppress(psutil.Error):
                member.kill()
    process.wait()


class Node:
    def __init__(self, number, process):
        self.address, self.link, self.process = f"10.77.0.{number}", f"node{number}", process

    @property
    def id(self):
        alive = (n for n in ray.nodes() if n["Alive"] and n["NodeManagerAddress"] == self.address)
        return next((node["NodeID"] for node in alive), None)

    def traffic(self):
        """Bytes sent and received."""
        counters = json.loads(ip(f"-s -j link show {self.link}"))[0]["stats64"]
        return counters["rx"]["bytes"], counters["tx"]["bytes"]

    def kill(self):
        kill_tree(self.process)


class Cluster:
    def __init__(self, stack, logs, environment):
        self._stack, self._logs, self._count = stack, logs, 1
        self.environment = {**ENVIRONMENT, **environment}

    def _spawn(self, command):
        log = self._stack.enter_context((self._logs / f"node{self._count}.log").open("w"))
        environment = {**os.environ, **self.environment}
        process = subprocess.Popen(
            [*map(str, command)], stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
        )
        self._stack.callback(kill_tree, process)
        return process

    def start_head(self, cpus, dashboard):
        flags = [f"--node-ip-address={HEAD}", "--port=6390", f"--num-cpus={cpus}"]
        flags += [f"--include-dashboard={dashboard}", "--metrics-export-port=8090"]
        self._spawn([*START, "--head", *flags, f"--system-config={json.dumps(QUICK_TO_NOTICE)}"])
        wait_until(lambda: "Ray runtime started" in (self._logs / "node1.log").read_text())
        ray.init(ADDRESS, _node_ip_address=HEAD, logging_level=logging.ERROR, log_to_driver=False)

    def add(self, cpus=1, hide=None, **resources):
        """The folder `hide` is empty on this node."""
        self._count += 1
        address = f"10.77.0.{self._count}"
        steps = ["read go", "ip link set lo up", f"ip addr add {address}/24 dev eth0"]
        steps += ["ip link set eth0 up", "mount -t tmpfs none /dev/shm"]
        steps += [f"mount -t tmpfs none {hide}"] if hide else []
        script = " && ".join([*steps, 'exec "$@"'])
        flags = [f"--address={ADDRESS}", f"--node-ip-address={address}", f"--num-cpus={cpus}"]
        flags.append(f"--resources={json.dumps(resources)}")
        process = self._spawn(["unshare", "-nm", "sh", "-c", script, "node", *START, *flags])
        node, own = Node(self._count, process), os.readlink("/proc/self/ns/net")
        wait_until(lambda: os.readlink(f"/proc/{process.pid}/ns/net") != own)
        ip(f"link add {node.link} type veth peer name eth0 netns {process.pid}")
        self._stack.callback(ip, f"link del {node.link}", check=False)
        ip(f"link set {node.link} master eth0 up")
        process.stdin.write(b"\n")
        process.stdin.flush()
        wait_until(lambda: node.id)
        return node


@contextmanager
def network():
    if "eth0" in dict(socket.if_nameindex()).values() or ip("route") or os.geteuid():
        pytest.skip("needs root, and a network namespace with nothing but loopback")
    ip("link add eth0 address 02:00:00:00:00:01 type bridge")
    try:
        ip(f"addr add {HEAD}/24 dev eth0")
        ip("link set eth0 up")
        yield
    finally:
        ip("link del eth0")


@contextmanager
def cluster(logs, head_cpus=0, dashboard=False, **environment):
    """Within `network`. This process is connected to the head."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, ENVIRONMENT, RAY_ADDRESS=ADDRESS))
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", True))
        ensure_token_if_auth_enabled()
        made = Cluster(stack, logs, environment)
        try:
            made.start_head(head_cpus, dashboard)
            yield made
        finally:
            ray.shutdown()
            reset_ray_address()  # or a later `ray.init()` would look for this cluster
