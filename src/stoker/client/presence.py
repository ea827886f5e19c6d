"""Tells the server of this user's store from a tunnel or a container that holds a local port."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker.files import write_atomically
from stoker.settings import Paths


@contextmanager
def present_at(paths: Paths, port: int) -> Iterator[None]:
    """Keeps a PID file while this process listens. Without one, commands use its API instead."""
    path = _pid_file(paths, port)
    with suppress(OSError):
        write_atomically(path, str(os.getpid()).encode())
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()


def is_own_server(paths: Paths, port: int) -> bool:
    """A killed server leaves its PID file, so the process must still hold the port."""
    import psutil

    try:
        process = psutil.Process(int(_pid_file(paths, port).read_bytes()))
        sockets = process.net_connections("tcp")
    except (OSError, ValueError, psutil.Error):
        return False
    return any(s.status == psutil.CONN_LISTEN and s.laddr and s.laddr.port == port for s in sockets)


def _pid_file(paths: Paths, port: int) -> Path:
    return paths.cache / "servers" / f"{port}.pid"
