"""Runs a node as a replica of Ray Serve. Only Ray's own processes import this module."""

import asyncio
import socket
import time

import ray

from stoker.cluster.driver import confine_replica
from stoker.cluster.node import Node
from stoker.cluster.wire import Deployment, NodeContact

_RETRY_SECONDS = 30


class Replica:
    def __init__(self, deployment: Deployment) -> None:
        """Returns at once: Serve calls no replica that is starting, and a load may be long."""
        host = ray.util.get_node_ip_address()
        confine_replica(host)
        name = f"{socket.gethostname()}-{ray.get_runtime_context().get_node_id()[:6]}"
        self._node = Node(deployment, name, host)
        self._began = time.monotonic()
        self._life = asyncio.get_running_loop().create_task(self._node.run())

    async def contact(self) -> NodeContact:
        return self._node.contact

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here."""
        if self._life.done() and time.monotonic() > self._began + _RETRY_SECONDS:
            raise RuntimeError(self._node.contact.failure)

    async def __del__(self) -> None:
        """Serve awaits this, so the node saves its conversations."""
        self._life.cancel()
        await asyncio.wait([self._life])
