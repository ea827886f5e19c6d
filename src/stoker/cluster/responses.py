"""Keeps the state of the Responses API at the gateway.

A node gets each request with its whole conversation, so any node can take the next turn, and the
conversation outlives the node that began it.
"""

import contextlib
import re
from dataclasses import replace

import msgspec

from stoker.cluster.relay import Forwarded
from stoker.engine.protocol import Json
from stoker.errors import StokerError
from stoker.server.openai.responses_store import STORE
from stoker.server.services import CALLER, SERVICES, read_object

_FINAL_EVENT = re.compile(rb"^event: response\.(?:completed|incomplete)\ndata: (.*)", re.MULTILINE)


async def with_conversation(forwarded: Forwarded) -> Forwarded:
    """Returns the request with its earlier turns, and has its response kept as it passes."""
    request = forwarded.request
    store = request.app[STORE]
    turn = await store.expand(request[CALLER], await read_object(request))

    def file(response: Json) -> None:
        model = None
        with contextlib.suppress(StokerError):  # The gateway's machine need not have it.
            model = request.app[SERVICES].catalog.find(response["model"])
        store.keep(turn, response, model)

    def keep(reply: bytes) -> None:
        if reply.startswith(b"{"):
            file(msgspec.json.decode(reply, type=Json))
        elif event := _FINAL_EVENT.search(reply):
            file(msgspec.json.decode(event[1])["response"])

    expanded = replace(forwarded, body=msgspec.json.encode(turn.body))
    return replace(expanded, on_reply=keep) if forwarded.route.endswith("/responses") else expanded
