"""The requests. Each depends only on its number, and says what was wrong with its answer."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import aiohttp

from benchmarks.dialects import DIALECTS, WHOLE, Json

STEADY, EMBEDDER, GUESTS = "steady", "embedder", ("guest-1", "guest-2")
_REQUESTS_PER_GUEST = 250
_GUESTS_SHARE = 0.2
_WORDS = ("old", "river", "runs", "past", "green", "hills", "où", "羊", "🐐")
_POLLED = ("/health", "/metrics", "/api/ps", "/api/tags", "/v1/models", "/stoker/activity")
_LEFT = "left"


@dataclass(frozen=True)
class Outcome:
    kind: str
    status: str
    problem: str | None = None


@dataclass(frozen=True)
class _Caller:
    session: aiohttp.ClientSession
    chance: random.Random
    model: str

    def text(self, most_words: int = 8) -> str:
        return " ".join(self.chance.choices(_WORDS, k=self.chance.randint(1, most_words)))

    async def post(self, path: str, body: Json | str) -> tuple[int, str]:
        data, json = (body, None) if isinstance(body, str) else (None, body)
        async with self.session.post(path, data=data, json=json) as response:
            return response.status, await response.text()


_Verdict = tuple[int | str, str | None]


async def _generate(caller: _Caller, stream: bool, prompt: str = "") -> _Verdict:
    dialect = caller.chance.choice(list(DIALECTS.values()))
    tokens = caller.chance.randint(1, 8)
    body = dialect.body(caller.model, prompt + caller.text(), tokens, stream=stream)
    status, text = await caller.post(dialect.path, body)
    ending = dialect.ending(text)
    return status, None if (status, ending) == (200, WHOLE) else f"{dialect.path}: {ending}"


async def _return_to_a_document(caller: _Caller) -> _Verdict:
    """Sends one of a few prompts that are long enough to be saved to disk and restored."""
    document = "".join(random.Random(caller.chance.randrange(16)).choices("abcdefgh", k=600))
    return await _generate(caller, True, document)


async def _embed(caller: _Caller) -> _Verdict:
    path, key = caller.chance.choice([("/v1/embeddings", "data"), ("/api/embed", "embeddings")])
    inputs = [caller.text() for _ in range(caller.chance.randint(1, 3))]
    async with caller.session.post(path, json={"model": EMBEDDER, "input": inputs}) as response:
        reply = await response.json()
    return response.status, None if len(reply.get(key, ())) == len(inputs) else f"{path}: {reply}"


async def _leave(caller: _Caller) -> _Verdict:
    """Disconnects after a moment, mostly while queued, or at the start of a long reply."""
    dialect = caller.chance.choice(list(DIALECTS.values()))
    patience = caller.chance.choice([caller.chance.uniform(0, 0.2), None])
    stream = patience is None or caller.chance.random() < 0.5
    body = dialect.body(caller.model, caller.text(), 500, stream=stream)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(patience), caller.session.post(dialect.path, json=body) as reply:
            if reply.status != 200:
                return reply.status, f"{dialect.path}: {await reply.text()}"
            reply.close()
    return _LEFT, None


async def _err(caller: _Caller) -> _Verdict:
    dialect = caller.chance.choice(list(DIALECTS.values()))
    body = dialect.body(caller.model, caller.text(), 1, stream=True)
    mistakes: list[tuple[int, Json | str]] = [
        (400, '{"model": '),
        (400, body | {"stream": "yes"}),
        (404, body | {"model": f"absent-{caller.chance.random()}"}),
    ]
    expected, mistake = caller.chance.choice(mistakes)
    status, text = await caller.post(dialect.path, mistake)
    return status, None if status == expected else f"{dialect.path} for {expected}: {text}"


async def _poll(caller: _Caller) -> _Verdict:
    async with caller.session.get(path := caller.chance.choice(_POLLED)) as response:
        text = await response.text()
    return response.status, None if response.status == 200 else f"{path}: {text}"


# With each kind's share of a hundred.
_KINDS: dict[str, tuple[int, Callable[[_Caller], Awaitable[_Verdict]]]] = {
    "streamed": (35, lambda caller: _generate(caller, True)),
    "unstreamed": (25, lambda caller: _generate(caller, False)),
    "long prompt": (5, _return_to_a_document),
    "embedding": (10, _embed),
    "departure": (10, _leave),
    "bad request": (10, _err),
    "poll": (5, _poll),
}


async def send(session: aiohttp.ClientSession, number: int) -> Outcome:
    chance = random.Random(number)
    guest = GUESTS[number // _REQUESTS_PER_GUEST % len(GUESTS)]
    model = guest if chance.random() < _GUESTS_SHARE else STEADY
    (kind,) = chance.choices(list(_KINDS), [share for share, _ in _KINDS.values()])
    try:
        status, problem = await _KINDS[kind][1](_Caller(session, chance, model))
    except (aiohttp.ClientError, TimeoutError) as error:
        return Outcome(kind, "no reply", repr(error))
    return Outcome(kind, str(status), problem)
