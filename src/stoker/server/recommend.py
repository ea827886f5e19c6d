"""The route that gives what `stoker recommend --json` prints."""

from aiohttp import web

from stoker.recommend import recommend_models
from stoker.server.services import SERVICES
from stoker.server.web.page import DOCTOR


async def list_recommended(request: web.Request) -> web.Response:
    """Waits for the doctor's thread, since two measurements at once would spoil each other."""
    settings = request.app[SERVICES].settings
    return await request.app[DOCTOR].run(lambda: recommend_models(settings))
