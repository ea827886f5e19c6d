"""Refuses media that no context holds, before the engine has unpacked them all.

The engine enlarges every picture to the projector's tiles, as floats, and only then measures the
prompt. That is 100 MiB for a thumbnail with SmolVLM. Counting takes one picture at a time.
"""

from stoker.scheduler.instance import Instance
from stoker.server.chat_body import image_part
from stoker.server.errors import over_limit
from stoker.server.media import places_in
from stoker.server.prompting.counting import count_media


async def require_media_room(instance: Instance, prompts: object, field: str) -> None:
    """For prompts or inputs that go to the engine in one request, and that nothing else counts."""
    sources = [place.source for place in places_in(prompts)]
    if len(sources) < 2:
        return
    context, total, counts = instance.abilities.context, 0, dict[str, int]()
    for source in sources:
        if source not in counts:
            url = source if source.startswith("data:") else f"data:image/png;base64,{source}"
            counts[source] = await count_media(instance, image_part(url))
        if (total := total + counts[source]) > context:
            limit = f"{context:,} tokens of media, which is the context"
            raise over_limit(f"`{field}`", limit, "Send fewer at once.", field)
