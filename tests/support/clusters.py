"""Real Ray nodes on loopback. Run as a module, it is a Ray cluster until its input ends."""

import contextlib
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass

import psutil

from tests.support.server import serving, wait_until

NODE = "X-Stoker-Node"


@contextlib.contextmanager
def clustering(*args, nodes=2, env=None):
    """`stoker cluster`, once all its nodes are ready."""
    with serving(*args, env=env, command="cluster") as gateway:
        wait_until(lambda: len(node_urls(gateway)) == nodes)
        yield gateway


def node_urls(gateway):
    return dict(re.findall(r"The node (\S+) is ready, at (\S+)", gateway.log))


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def listening_addresses(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            listening = (c for c in process.net_connections() if c.status == psutil.CONN_LISTEN)
            yield from (connection.laddr.ip.removeprefix("::ffff:") for connection in listening)


def machine_of(root, node):
    """The processes of a Ray node below `root`, its engines included."""
    flag = "--node_id=" + node.rpartition("-")[2]
    for process in descendants(root):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name() == "raylet" and any(w.startswith(flag) for w in process.cmdline()):
                return [process, *process.children(recursive=True)]
    raise AssertionError(f"There is no raylet of {node}")


def send_signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def have_ended(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


@dataclass
class Ray:
    address: str
    env: dict
    process: subprocess.Popen


@contextlib.contextmanager
def existing_ray(env):
    command = [sys.executable, "-m", __name__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | env, **pipes) as process:
        yield Ray(*json.loads(process.stdout.readline()), process)


if __name__ == "__main__":
    from stoker.cluster.driver import local_ray

    with local_ray(2) as address:
        import ray
        from ray import serve

        ray.init(address, log_to_driver=False)
        serve.start(proxy_location="Disabled")  # Or it takes port 8000.
        variables = {name: text for name, text in os.environ.items() if name.startswith("RAY_")}
        print(json.dumps([address, variables]), flush=True)
        sys.stdin.read()
        ray.shutdown()
