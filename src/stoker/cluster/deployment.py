"""The gateway's end of Ray's driver."""

import asyncio
import contextlib
import importlib.util
import logging
import pickle
import re
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from stoker.cluster.wire import Order, Roster, Shape
from stoker.errors import InputError, StokerError
from stoker.units import MIB

log = logging.getLogger("stoker")

_CONNECT_SECONDS = 5


def require_ray(shape: Shape) -> None:
    """Ray itself tries a wrong address for minutes."""
    if sys.platform == "win32":
        raise StokerError("A cluster needs Linux or macOS. Run it in WSL.")
    if not all(map(importlib.util.find_spec, ("ray", "starlette"))):
        raise StokerError(
            "A cluster needs Ray Serve. Install stoker with its extra: in its folder, run "
            '`pip install ".[cluster]"`.'
        )
    if shape.ray_address in (None, "auto"):
        return
    match = re.fullmatch(r"\[?([\w.:-]+?)\]?:([0-9]{1,5})", shape.ray_address or "", re.ASCII)
    if not match or int(match[2]) >= 2**16:
        raise InputError(f"--ray is {shape.ray_address!r}. Give the head's HOST:PORT, or auto.")
    try:
        socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise StokerError(
            f"No Ray cluster answers at {shape.ray_address}: {error}. Start one with "
            "`ray start --head`, or leave out --ray for one on this machine."
        ) from error


@contextlib.asynccontextmanager
async def deployed(order: Order, log_path: Path) -> AsyncIterator[AsyncIterator[Roster]]:
    """The rosters never end but with an error."""
    log_path.parent.mkdir(parents=True, exist_ok=True)
    log.info("Deploying %s on Ray Serve (Ray's log: %s)", order.application, log_path)
    with log_path.open("wb") as output:
        driver = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "stoker.cluster.driver"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=output,
            start_new_session=True,  # Ctrl-C must reach the gateway first.
            limit=16 * MIB,
        )
    assert driver.stdin and driver.stdout
    try:
        driver.stdin.write(pickle.dumps(order))
        yield _rosters(driver.stdout, log_path)
    finally:
        driver.stdin.close()
        await driver.wait()


async def _rosters(lines: asyncio.StreamReader, log_path: Path) -> AsyncIterator[Roster]:
    async for line in lines:
        roster = msgspec.json.decode(line, type=Roster)
        if roster.failure:
            raise StokerError(f"{roster.failure} See {log_path}")
        yield roster
    raise StokerError(f"The connection to Ray has ended. See {log_path}")
