"""One model's stay in memory, from its launch until the memory is free again."""

import asyncio
import logging
import time
from collections.abc import Callable

from stoker.errors import EngineError, StokerError
from stoker.runtime import failed_kernels, gpu_memory
from stoker.runtime.instance import Instance
from stoker.runtime.launch import Launch
from stoker.runtime.launcher import Launcher
from stoker.runtime.retries import Retries

log = logging.getLogger("stoker")


class Resident:
    def __init__(self, launch: Launch, launcher: Launcher) -> None:
        self.launch = launch
        self.model = launch.model
        """Of the models that share it, the one that was asked for last."""
        self.instance: Instance | None = None
        """Set once it has loaded."""
        self.is_retired = False
        self.stop = asyncio.Event()
        self.launcher = launcher
        self._retries = Retries(launcher)
        self._last_tried: Instance | None = None

    @property
    def takes_requests(self) -> bool:
        return not (self.is_retired or self.stop.is_set())

    async def live(
        self, on_loaded: Callable[[Instance], None], on_crashed: Callable[[], None]
    ) -> StokerError | None:
        """Returns when nothing of it is left, with the error if it never loaded."""
        name = self.launch.model.name
        try:
            launch = self.launch
            while True:
                try:
                    await self._run(launch, on_loaded, on_crashed)
                    return None
                except EngineError as error:
                    launch = await self._retries.after(launch, error)
        except (StokerError, OSError) as error:
            tried = self._last_tried if isinstance(error, EngineError) else None
            cause = await tried.watch.explain_failure() if tried else ""
            return EngineError(f"Cannot load {name}. {cause}{error}")
        except Exception as error:
            log.exception("Loading %s failed", name)
            return EngineError(f"Cannot load {name}: {error!r}. Please report this as a bug.")

    async def _run(
        self, launch: Launch, on_loaded: Callable[[Instance], None], on_crashed: Callable[[], None]
    ) -> None:
        instance = self._last_tried = self.launcher.start(launch)

        async def serve() -> None:
            await self._load(instance)
            on_loaded(instance)
            await instance.process.wait_for_exit()
            log.error("%s stopped. %s", launch.model.name, instance.process.describe_exit())
            self._blame_kernels(instance)
            self.stop.set()
            on_crashed()

        serving, stopping = asyncio.create_task(serve()), asyncio.create_task(self.stop.wait())
        try:
            await asyncio.wait((serving, stopping), return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
            elif self.instance:
                log.info("Unloading %s", launch.model.name)
                if instance.conversations:
                    await instance.conversations.save_all()
        finally:
            if instance.conversations:
                instance.conversations.close()
            serving.cancel()
            stopping.cancel()
            async with gpu_memory.returned(instance.cuda_bytes):
                await instance.process.stop()
            await instance.traffic.close()
            await instance.watch.close()

    def _blame_kernels(self, dead: Instance) -> None:
        model, engine = dead.launch.model, dead.launch.plan.engine
        if dead.process.has_faulted and not engine.kernels.are_stock:
            log.warning("%s will run on stock kernels from its next load", model.name)
            cause = dead.process.describe_exit()
            failed_kernels.remember(self.launcher.settings.paths, model, engine, cause)

    async def _load(self, instance: Instance) -> None:
        name, began = instance.launch.model.name, time.monotonic()
        log.info("Loading %s (log: %s)", name, instance.process.log.path)
        with self.launcher.occupancy.occupied():
            await instance.wait_until_ready(self.launcher.settings.load_timeout)
        self._retries.accept(instance)
        await instance.watch.accept(instance.placement)
        self.instance = instance
        elapsed, context = time.monotonic() - began, instance.abilities.context
        log.info("Loaded %s in %.1f s, with a context of %d", name, elapsed, context)
        instance.watch.announce()
