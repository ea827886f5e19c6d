"""Runs an engine's RPC worker, which lends this machine to a model that is served from another."""

import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from stoker.engine.environment import inherited
from stoker.engine.info import Engine
from stoker.engine.programs import rpc_worker_beside
from stoker.errors import EngineError, InputError
from stoker.processes import Child


def worker_command(engine: Engine, host: str, port: int, more: Sequence[str]) -> list[str]:
    program = rpc_worker_beside(Path(engine.command[0]))
    if program is None or "RPC" not in engine.backends:
        raise InputError(
            f"The engine {engine.name!r} has no RPC worker. `stoker engine build` makes one."
        )
    try:
        # The worker takes only a numeric address, and does not say why it cannot listen.
        with socket.create_server((host, port)) as trial:
            host, port = trial.getsockname()
    except (OSError, UnicodeError, TypeError) as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error}. Choose a free port on an IPv4 address."
        ) from error
    return [str(program), "--host", host, "--port", str(port), *more]


def run_worker(command: Sequence[str]) -> None:
    """Runs the worker until it is interrupted. It never ends of itself but by a fault."""
    child = Child(command, output=sys.stderr.fileno(), env=inherited(os.environ))
    try:
        child.process.wait()
    finally:
        child.close()
    raise EngineError("The RPC worker has stopped. Its own words are above.")
