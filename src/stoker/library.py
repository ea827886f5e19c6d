"""`stoker.load`: a model for Python programs, with no server to manage.

Chats use OpenAI's dialect, since that is the shape in which programs have messages and tools.
"""

import asyncio
import atexit
import json
import os
import queue
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

from stoker.cli.arguments import locate
from stoker.cli.logs import log_note
from stoker.cli.terminal import progress_display
from stoker.client.http import OnText, reported_losses
from stoker.client.model import CallOptions, ModelClient
from stoker.connect import Connector, anchored
from stoker.errors import InputError, ServerError, StokerError
from stoker.models.model import read_options

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_CLOSED = "The model is closed, or belongs to another process. Call stoker.load again."

Messages = str | Iterable[Mapping[str, Any]]
"""What the user says, or a whole chat as OpenAI's message objects."""


class ChatOptions(TypedDict, total=False):
    """The options of one chat. What is left out is left to the model."""

    system: str
    tools: Sequence[Mapping[str, Any]]
    """As in OpenAI's API, like `tool_choice`."""
    tool_choice: str | Mapping[str, Any]
    schema: Mapping[str, Any]
    """The JSON schema that the reply follows."""
    think: bool | str
    truncate: bool
    max_tokens: int
    stop: str | Sequence[str]
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    presence_penalty: float
    frequency_penalty: float


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    text: str
    thinking: str
    tool_calls: list[ToolCall]
    finish_reason: str
    """`stop`, `tool_calls`, or `length` for a reply that was cut off."""
    prompt_tokens: int
    completion_tokens: int

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to append to the chat for its next turn."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in self.tool_calls
        ]
        extras = {"reasoning_content": self.thinking, "tool_calls": calls}
        present = {name: value for name, value in extras.items() if value}
        return {"role": "assistant", "content": self.text, **present}


class ReplyStream(Iterator[str]):
    """Yields a reply's text as it arrives. Closing or dropping it stops the reply."""

    reply: Reply
    """The whole reply, once the last piece has been read."""

    def __init__(self, pieces: Generator[str | Reply, None, None]) -> None:
        self._pieces = pieces

    def __next__(self) -> str:
        if isinstance(piece := next(self._pieces), str):
            return piece
        self.reply = piece
        self.close()
        raise StopIteration

    def close(self) -> None:
        self._pieces.close()


class LoadedModel:
    """A model that `load` has made ready. Its methods block, and threads may share it."""

    def __init__(self, loop: "_LoopThread", model: ModelClient, options: CallOptions) -> None:
        self.name = model.name
        self.url = model.client.url
        """The base URL of its server, for any client of Ollama or, with `/v1`, of OpenAI."""
        self._loop = loop
        self._model = model
        self._options = options
        weakref.finalize(self, loop.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<stoker.LoadedModel {self.name!r}>"

    def close(self) -> None:
        """Ends the calls in progress, and stops the server if it is a private one."""
        self._loop.close()

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Reply:
        """Returns the model's reply. Nothing is remembered from one call to the next."""
        return self._loop.run(self._answer(self._request(messages, options)))

    def stream(self, messages: Messages, **options: Unpack[ChatOptions]) -> ReplyStream:
        """Works as `chat`, but yields the text as it arrives."""
        return ReplyStream(self._pieces(self._request(messages, options)))

    @overload
    def embed(self, texts: str, *, dimensions: int | None = None) -> list[float]: ...  # type: ignore[overload-overlap]
    @overload
    def embed(
        self, texts: Iterable[str], *, dimensions: int | None = None
    ) -> list[list[float]]: ...
    def embed(
        self, texts: str | Iterable[str], *, dimensions: int | None = None
    ) -> list[float] | list[list[float]]:
        """Returns a vector for each text, or the one vector of a single string."""
        reply = self._loop.run(self._model.embed(_listed(texts), self._options, dimensions))
        return reply.embeddings[0] if isinstance(texts, str) else reply.embeddings

    def rerank(self, query: str, documents: Iterable[str]) -> list[float]:
        """Returns each document's score, in the order given. A higher one is more relevant."""
        listed = _listed(documents)
        return self._loop.run(self._model.rerank(query, listed)) if listed else []

    def _request(self, messages: Messages, options: ChatOptions) -> dict[str, Any]:
        given: dict[str, Any] = {k: v for k, v in options.items() if v is not None}
        if unknown := given.keys() - ChatOptions.__optional_keys__:
            raise InputError(
                f"There is no option {min(unknown)!r}. "
                f"Use one of {', '.join(ChatOptions.__annotations__)}."
            )
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        system = [{"role": "system", "content": given.pop("system")}] if "system" in given else []
        if "schema" in given:
            named = {"name": "reply", "schema": given.pop("schema")}
            given["response_format"] = {"type": "json_schema", "json_schema": named}
        chat = {"model": self.name, "messages": [*system, *turns]}
        return given | chat | {"options": self._options.parameters}

    async def _answer(self, request: Mapping[str, Any], on_text: OnText | None = None) -> Reply:
        text, thinking = list[str](), list[str]()

        def collect(piece: str, is_thinking: bool) -> None:
            (thinking if is_thinking else text).append(piece)
            if on_text:
                on_text(piece, is_thinking)

        ending = await self._model.client.chat(request, collect, _log_losses)
        calls = []
        for call in ending.tool_calls:
            try:
                calls.append(ToolCall(call.id, call.name, json.loads(call.arguments or "{}")))
            except ValueError:
                raise StokerError(
                    f"The model's call of {call.name} is not whole JSON. "
                    "If the reply was cut off, raise max_tokens; else try again."
                ) from None
        return Reply(
            "".join(text),
            "".join(thinking),
            calls,
            ending.reason or "stop",
            ending.prompt_tokens,
            ending.completion_tokens,
        )

    def _pieces(self, request: Mapping[str, Any]) -> Generator[str | Reply, None, None]:
        arrived = queue.SimpleQueue[tuple[str, bool] | None]()
        answer = self._loop.submit(self._answer(request, lambda *piece: arrived.put(piece)))
        answer.add_done_callback(lambda _: arrived.put(None))
        try:
            yield from (text for text, is_thinking in iter(arrived.get, None) if not is_thinking)
            yield self._loop.wait(answer)
        finally:
            answer.cancel()


def load(model: str | os.PathLike[str], *, num_ctx: int | None = None) -> LoadedModel:
    """Returns a model that is ready to use, after pulling it if it is missing.

    `model` is a name, `hf.co/ORG/REPO[:QUANT]`, a GGUF file or a safetensors folder. A running
    server is used if it has the model. Otherwise a private one runs until the model is closed or
    dropped, or Python exits. Without `num_ctx`, the context grows as chats need it.
    """
    settings, remote = locate(None, None)
    options = CallOptions(parameters=dict(read_options({"num_ctx": num_ctx})[0]))
    loop = _LoopThread()
    try:
        connector = Connector(
            settings, loop, log_note, progress_display, server_pulls=bool(remote), key_in_url=True
        )
        loop.cleanup.push_async_callback(connector.aclose)
        found = connector.find_or_pull(anchored(os.fspath(model), settings))
        client = connector.connect(found, options.parameters)
        if not found.local:
            loop.run(_load_on_server(client, options))
        return LoadedModel(loop, client, options)
    except BaseException:
        loop.close()
        raise


async def _load_on_server(model: ModelClient, options: CallOptions) -> None:
    """Loads it now, so that a model that does not fit fails here, as on a private server."""
    try:
        await model.load(options, embeds="completion" not in (await model.describe()).capabilities)
    except ServerError as error:
        if error.code != "reranker":
            raise
        await model.context()  # Ollama's routes load no reranker.
    for note in await model.client.notes(model.name):
        log_note(note)


def _listed(texts: str | Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def _log_losses(headers: Mapping[str, str]) -> None:
    for note in reported_losses(headers):
        log_note(note)


class _LoopThread:
    """Runs an event loop on a thread of its own until it is closed, or Python exits.

    Its callers block. They may be in any thread, and may have a running loop themselves, as a
    notebook does.
    """

    def __init__(self) -> None:
        self.cleanup = AsyncExitStack()
        """It is unwound on the loop, once every coroutine has ended."""
        self._calls: set[asyncio.Task[Any]] = set()
        self._stopping = asyncio.Event()
        self._is_open = True
        self._lock = threading.RLock()
        started = Future[asyncio.AbstractEventLoop]()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._main(started)), name="stoker", daemon=True
        )
        self._thread.start()
        self._loop = started.result()
        atexit.register(self.close)

    def submit(self, coro: Coroutine[Any, Any, Result]) -> Future[Result]:
        with self._lock:
            if not (self._is_open and self._thread.is_alive()):
                coro.close()
                raise StokerError(_CLOSED)
            return asyncio.run_coroutine_threadsafe(self._tracked(coro), self._loop)

    def run(self, coro: Coroutine[Any, Any, Result]) -> Result:
        return self.wait(self.submit(coro))

    def wait(self, future: Future[Result]) -> Result:
        """Returns the result. Ctrl-C cancels the coroutine."""
        try:
            return future.result()
        except CancelledError:
            raise StokerError(_CLOSED) from None
        finally:
            future.cancel()

    def stop(self) -> None:
        """Begins to close. It never waits, so the garbage collector may call it in any thread."""
        with self._lock:
            if self._is_open and self._thread.is_alive():
                self._is_open = False
                self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        self.stop()
        self._thread.join()

    async def _main(self, started: Future[asyncio.AbstractEventLoop]) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(_LastingExecutor())
        started.set_result(loop)
        async with self.cleanup:
            await self._stopping.wait()
            for call in self._calls:
                if not call.cancelling():  # A second cancellation would cut its cleanup short.
                    call.cancel()
            await asyncio.gather(*self._calls, return_exceptions=True)
        atexit.unregister(self.close)

    async def _tracked(self, coro: Coroutine[Any, Any, Result]) -> Result:
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        try:
            return await coro
        finally:
            self._calls.remove(task)


class _LastingExecutor(ThreadPoolExecutor):
    """Python shuts thread pools down before `atexit`, where a server still has work for one."""

    def submit(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        try:
            return super().submit(fn, *args, **kwargs)
        except RuntimeError:
            done = Future[Result]()
            done.set_result(fn(*args, **kwargs))
            return done
