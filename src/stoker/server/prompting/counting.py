"""The tokens that an image or a sound takes, which only the engine knows."""

from stoker.scheduler.instance import CHAT, EngineRefusalError, Instance, Json

_OLLAMAS_ESTIMATE = 768


async def count_media(instance: Instance, part: Json) -> int:
    async def count(*parts: Json) -> int:
        content = [*parts, {"type": "text", "text": "."}]
        body = {"messages": [{"role": "user", "content": content}]}
        return int((await instance.call(f"{CHAT}/input_tokens", body))["input_tokens"])

    try:
        return await count(part) - await count()
    except EngineRefusalError:  # An older engine, or damaged media, which the request will report.
        return _OLLAMAS_ESTIMATE
