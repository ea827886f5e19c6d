"""Keeps the state of the Responses API at the gateway.

A node gets each request with its whole conversation, so any node can take the next turn, and the
conversation outlives the node that began it.
"""

import re
from dataclasses import replace

import msgspec

from stoker.cluster.relay import Forwarded
from stoker.engine.protocol import Json
from stoker.server.responses.store import STORE
from stoker.server.services import CALLER, read_object

_FINAL_EVENT = re.compile(rb"^event: response\.(?:completed|incomplete)\ndata: (.*)", re.MULTILINE)


async def with_conversation(forwarded: Forwarded) -> Forwarded:
    """Returns the request with its earlier turns, and has its response kept as it passes."""
    request = forwarded.request
    store = request.app[STORE]
    turn = await store.expand(request[CALLER], await read_object(request))

    def keep(reply: bytes) -> None:
        if reply.startswith(b"{"):
            store.keep(turn, msgspec.json.decode(reply, type=Json))
        elif event := _FINAL_EVENT.search(reply):
            store.keep(turn, msgspec.json.decode(event[1])["response"])

    expanded = replace(forwarded, body=msgspec.json.encode(turn.body))
    return replace(expanded, on_reply=keep) if forwarded.route.endswith("/responses") else expanded
