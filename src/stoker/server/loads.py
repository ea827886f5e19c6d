"""Loads models on request, and tells listeners of each change of state, as llama-server does."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Iterator

from stoker.engine.protocol import Json
from stoker.errors import StokerError
from stoker.kvcache.callers import LOCAL, Caller
from stoker.models.model import Model
from stoker.scheduler.launch import LoadOptions
from stoker.scheduler.runtime import Runtime
from stoker.server.catalog import router_name
from stoker.telemetry.requests import RequestRecord

log = logging.getLogger("stoker")

_MOST_UNREAD_EVENTS = 1024


class Loads:
    """Runs the loads that no request waits for, and remembers why the last one failed."""

    def __init__(self, runtime: Runtime, *, autoloads: bool) -> None:
        self.autoloads = autoloads
        self._runtime = runtime
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._failures: dict[str, str] = {}
        self._announced: dict[str, tuple[Model, str]] = {}
        """The models that listeners know as loading or loaded."""
        self._listeners: set[asyncio.Queue[Json]] = set()
        runtime.on_change = self._announce

    def start(self, model: Model, *, may_stay: bool) -> None:
        """Begins a load. With `may_stay`, a model without a keep-alive of its own never expires."""
        if (name := model.listed_name) in self._tasks:
            return
        stays = may_stay and self._runtime.config_of(model).keep_alive is None
        options = LoadOptions(keep_alive=math.inf if stays else None)

        def finish(_: object) -> None:
            del self._tasks[name]
            self._announce(model)

        self._tasks[name] = asyncio.create_task(self._load(model, options))
        self._tasks[name].add_done_callback(finish)
        self._announce(model)

    async def unload(self, *models: Model) -> None:
        """Also gives up the loads of these models that still wait for room."""
        waiting = (self._tasks.get(model.listed_name) for model in models)
        await asyncio.gather(*(t for t in waiting if t and t.cancel()), return_exceptions=True)
        await self._runtime.unload(*models)

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def may_serve(self, model: Model, autoload: str | None) -> bool:
        """Says whether a request may wait for the model. `autoload` is its query's."""
        may_load = self.autoloads if autoload is None else autoload.lower() in ("true", "1")
        return may_load or self._state(model) != "unloaded"

    def status(self, model: Model) -> Json:
        state = self._state(model)
        if state == "unloaded" and (error := self._failures.get(model.listed_name)):
            return {"value": state, "failed": True, "exit_code": 1, "error": error}
        return {"value": state}

    @contextlib.contextmanager
    def listening(self) -> Iterator[asyncio.Queue[Json]]:
        """Yields a queue of events, which begins with the models that are loaded or loading."""
        queue = asyncio.Queue[Json]()
        for model, state in self._announced.values():
            queue.put_nowait(self._event(model, state))
        self._listeners.add(queue)
        try:
            yield queue
        finally:
            self._listeners.remove(queue)

    def publish(self, event: Json) -> None:
        for queue in self._listeners:
            if queue.qsize() >= _MOST_UNREAD_EVENTS:
                queue.get_nowait()
            queue.put_nowait(event)

    def _state(self, model: Model) -> str:
        state = self._runtime.state(model)
        return "loading" if state == "unloaded" and model.listed_name in self._tasks else state

    async def _load(self, model: Model, options: LoadOptions) -> None:
        caller, record = Caller(LOCAL), RequestRecord.unreported()
        try:
            async with self._runtime.acquire(model, options, slots=0, caller=caller, record=record):
                pass
        except StokerError as error:
            log.error("%s: %s", model.name, error)
            self._announce(model, error)

    def _announce(self, changed: Model, failure: StokerError | None = None) -> None:
        """Publishes each change of state. All models are checked, since they may share engines."""
        if failure:
            self._failures[changed.listed_name] = str(failure)
        _, known = self._announced.get(changed.listed_name, (changed, "unloaded"))
        self._announced[changed.listed_name] = changed, known
        for name, (model, before) in list(self._announced.items()):
            self._announced[name] = model, (state := self._state(model))
            if state == "unloaded":
                del self._announced[name]
            elif state == "loaded" or before == "unloaded":
                self._failures.pop(name, None)
            if state != before:
                self.publish(self._event(model, state))

    def _event(self, model: Model, state: str) -> Json:
        name = router_name(model.listed_name)
        data: Json = {"status": state}
        if instance := self._runtime.running(model):
            data["info"] = {**instance.description, "id": name}
        elif state == "unloaded":
            error = self._failures.get(model.listed_name)
            data |= {"exit_code": 1, "error": error} if error else {"exit_code": 0}
        event = "model_status" if state == "loading" else "status_change"
        return {"model": name, "event": event, "data": data}
