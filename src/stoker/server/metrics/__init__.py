"""`GET /metrics`. A scrape takes no lease, so it neither loads a model nor keeps one loaded."""

from aiohttp import web

from stoker.scheduler.catalog import OneModel
from stoker.server.metrics.engines import EngineReports, labelled
from stoker.server.services import SERVICES, Call

__all__ = ["ENGINE_REPORTS", "EngineReports", "scrape"]

ENGINE_REPORTS = web.AppKey("engine_reports", EngineReports)
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


async def scrape(request: web.Request) -> web.Response:
    """Where it is of one model, the engine's series come as llama-server gives them."""
    from stoker.server.metrics import series  # Not at the top: it would delay every start.

    services = request.app[SERVICES]
    recorder, instances = services.runtime.recorder, services.runtime.instances()
    is_single = isinstance(services.catalog, OneModel)
    chosen = None if is_single or "model" not in request.query else Call.of(request, {}).model
    if chosen:
        instances = {name: each for name, each in instances.items() if name == chosen.listed_name}
    reports = await request.app[ENGINE_REPORTS].fetch(instances)
    tallies = [recorder.of(chosen)] if chosen else [recorder.unnamed, *recorder.tallies]
    own = series.render(tallies, instances)
    engines = "".join(reports.values()) if is_single or chosen else labelled(reports)
    return web.Response(body=(own + engines).encode(), headers={"Content-Type": _CONTENT_TYPE})
