"""The meter for callers that hold no `Lease`."""

from stoker.engine.protocol import Chunk, Json
from stoker.scheduler.instance import Instance
from stoker.telemetry import requests


class Meter(requests.Meter):
    def __init__(self, instance: Instance, body: Json) -> None:
        super().__init__(body, requests.current_request(), instance.timings.record)

    def see_chunks(self, chunks: list[Json]) -> None:
        self.see(map(Chunk.of, chunks))
