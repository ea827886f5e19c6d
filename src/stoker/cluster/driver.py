"""Ray's driver, in a process of its own, so that Ray's threads and signals spare the gateway.

It reads a `Deployment` from standard input, and writes a `Roster` whenever that changes. When its
input ends, as it does even if the gateway is killed, it removes what it has started.

Ray has no setting for two of the things that keep it to the addresses it was given, so its own
functions are replaced. If a release renames one, the start fails, and does not go on unconfined.
"""

import contextlib
import os
import pickle
import secrets
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import msgspec
import psutil

from stoker.cluster.wire import Deployment, NodeContact, Roster
from stoker.errors import StokerError

# The paths of Ray's sockets add some 70 bytes to this, of the 104 that they may have.
_SHORT_FOLDER = "/tmp"
_NODE = {
    "node_ip_address": "127.0.0.1",
    "include_dashboard": False,
    "include_log_monitor": False,
    "dashboard_agent_listen_port": 0,
    "object_store_memory": 80 * 2**20,
    # Where it finds a TPU, Ray asks Google's metadata service about it.
    "resources": {"TPU": 0},
}
_CALL_SECONDS = 2
_LEAVING_SECONDS = 30


def main() -> None:
    deployment: Deployment = pickle.load(sys.stdin.buffer)
    output = os.dup(1)
    os.dup2(2, 1)  # Ray prints too.

    def send(roster: Roster) -> None:
        data = msgspec.json.encode(roster) + b"\n"
        with contextlib.suppress(BrokenPipeError):
            os.write(output, data)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_interrupt_at_end_of_input, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, signal.SIG_IGN)
        try:
            address = deployment.options.ray_address
            stack.enter_context(
                _connected(address or stack.enter_context(local_ray(deployment.options.nodes or 1)))
            )
            for roster in _rosters(deployment, *stack.enter_context(_deployed(deployment))):
                send(roster)
        except Exception as error:
            traceback.print_exc()
            cause = str(error).strip().rpartition("\n")[2] or repr(error)
            send(Roster(failure=cause if isinstance(error, StokerError) else f"Ray: {cause}"))
            time.sleep(_LEAVING_SECONDS)  # The gateway's leaving must not cut the clean-up short.
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextlib.contextmanager
def local_ray(nodes: int) -> Iterator[str]:
    """Runs Ray on loopback, and yields its address. The head takes no work, so any node may die."""
    with tempfile.TemporaryDirectory(prefix="stoker-", dir=_SHORT_FOLDER) as scratch:
        os.environ.update(_local_variables(scratch))
        from ray.cluster_utils import Cluster

        _confine_head()
        try:
            cluster = Cluster()
            cluster.add_node(num_cpus=0, no_monitor=True, **_NODE)
            for _ in range(nodes):
                cluster.add_node(num_cpus=1, **_NODE)
            yield cluster.address
        finally:
            kill_descendants()


def confine_replica(host: str) -> None:
    """Serve opens a gRPC port on every interface, though it is only called at the node's."""
    from ray.serve._private import replica

    listen = replica.add_port_to_grpc_server
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    _replace(replica, "add_port_to_grpc_server", lambda server, _: listen(server, address))


def kill_descendants() -> None:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=2)


def _interrupt_at_end_of_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_LEAVING_SECONDS)
    kill_descendants()
    os._exit(1)


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    import ray

    ray.init(address, log_to_driver=False)
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _deployed(deployment: Deployment) -> Iterator[tuple[Any, int]]:
    """Yields the nodes' handle and their number. They have no route on Serve's own proxy."""
    import ray
    from ray import serve

    from stoker.cluster.node import Replica

    gpus = deployment.options.gpus
    offers = (node["Resources"] for node in ray.nodes() if node["Alive"])
    able = sum(has.get("CPU", 0) >= 1 and has.get("GPU", 0) >= gpus for has in offers)
    if not (count := deployment.options.nodes or able):
        raise StokerError(
            f"No Ray node has a CPU and {gpus} GPUs. Add one, or give --nodes to wait for them."
        )
    if deployment.options.ray_address is None:
        serve.start(proxy_location="Disabled")
    nodes = serve.deployment(
        Replica,
        name="node",
        num_replicas=count,
        max_replicas_per_node=1,
        ray_actor_options={"num_cpus": 1, "num_gpus": gpus},
        graceful_shutdown_wait_loop_s=0.1,
        logging_config={"enable_access_log": False},
    )
    target = serve.RunTarget(nodes.bind(deployment), name=deployment.application, route_prefix=None)
    try:
        (handle,) = serve.run_many([target], wait_for_applications_running=False)
        yield handle, count
    finally:
        serve.delete(deployment.application)


def _rosters(deployment: Deployment, handle: Any, count: int) -> Iterator[Roster]:
    from ray import serve
    from ray.serve.exceptions import DeploymentUnavailableError

    last = None
    while True:
        status = serve.status().applications.get(deployment.application)
        if status is None:
            raise StokerError(f"{deployment.application} was deleted from Ray Serve.")
        if status.status == "DEPLOY_FAILED":
            cause = status.deployments["node"].message.strip().rpartition("\n")[2]
            raise StokerError(f"Ray cannot start a node: {cause}. Install this stoker on each.")
        answers = []
        if status.deployments and status.deployments["node"].replica_states.get("RUNNING"):
            with contextlib.suppress(TimeoutError, DeploymentUnavailableError):
                call = handle.broadcast("contact")
                answers = call.results(timeout_s=_CALL_SECONDS, return_exceptions=True)
        contacts = sorted((a for a in answers if isinstance(a, NodeContact)), key=lambda c: c.name)
        if (roster := Roster(count, tuple(contacts))) != last:
            yield (last := roster)
        is_whole = sum(bool(contact.url) for contact in contacts) == count
        time.sleep(_CALL_SECONDS if is_whole else _CALL_SECONDS / 4)


def _local_variables(scratch: str) -> dict[str, str]:
    """Returns the variables of a cluster on loopback. Ray reads them as it is imported."""
    return {
        # Or Ray turns 127.0.0.1 into the address that leads to 8.8.8.8, and listens on all.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray runs the code of whoever reaches its ports, as this machine's other users do.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        # Also holds the file by which `ray.init()` finds a cluster.
        "RAY_TMPDIR": scratch,
        # Engines inherit a worker's priority, which is otherwise lowered.
        "RAY_worker_niceness": "0",
    }


def _confine_head() -> None:
    """Even with the dashboard and reporting off, its process asks the clouds' metadata services."""
    from ray._private.node import Node

    _replace(Node, "start_api_server", lambda *args, **kwargs: None)


def _replace(owner: object, name: str, function: Any) -> None:
    if not hasattr(owner, name):
        raise AttributeError(f"This version of Ray has no {name}")
    setattr(owner, name, function)


if __name__ == "__main__":
    main()
