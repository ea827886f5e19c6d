"""Ollama's routes about the server itself, and about its cloud, which stoker does not have."""

from aiohttp import web

from stoker.server.errors import ApiError
from stoker.server.services import json_response

API_VERSION = "0.33.0"
"""The Ollama whose API this is. Clients gate features on it, and some read only plain X.Y.Z."""


async def version(request: web.Request) -> web.Response:
    return json_response({"version": API_VERSION})


async def status(request: web.Request) -> web.Response:
    return json_response({"cloud": {"disabled": True, "source": "config"}})


async def refuse_cloud(request: web.Request) -> web.Response:
    """Ollama's status and opening words for a disabled cloud. A 401 would start a sign-in."""
    raise ApiError(
        403,
        "ollama cloud is disabled: accounts, cloud models and web search are not offered by "
        "stoker, which runs models on this machine only",
    )
