"""What the middlewares leave on a request for its handler."""

from aiohttp import web

from stoker.kvcache.callers import Caller
from stoker.telemetry.requests import RequestRecord

CALLER = web.RequestKey("caller", Caller)
"""Set where the key is checked. A request to a public route has none."""
RECORD = web.RequestKey("record", RequestRecord)
