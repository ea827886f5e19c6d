"""Does what `stoker launch` was asked: loads the model, warns, and runs the agent or prints."""

import asyncio
import logging
import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from http import HTTPStatus
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

import click

from stoker.cli.engine import choose_engine
from stoker.cli.launch.agents import AGENTS, Agent, Backend
from stoker.cli.launch.foreground import run_in_foreground
from stoker.cli.terminal import progress_display, show, show_note
from stoker.client.endpoint import Endpoint
from stoker.client.http import Client
from stoker.client.management import RemoteModels
from stoker.client.model import ModelClient
from stoker.client.names import anchored
from stoker.connect import Connector
from stoker.describe import listed
from stoker.errors import InputError, NotFoundError
from stoker.models.store import Store
from stoker.notes import Note
from stoker.settings import Settings

_PROBE_SECONDS = 2
_POLL_SECONDS = 0.2
_NO_KEY = "stoker"
"""Agents insist on a key, even for a server that has none."""
_USERS_KEY = "$STOKER_API_KEY"


def run_agent(
    name: str, arguments: Sequence[str], model: str | None, settings: Settings, server_pulls: bool
) -> int:
    """Returns the agent's exit status."""
    agent = AGENTS[name]
    if not (program := shutil.which(name)):
        raise NotFoundError(f"{agent.title} is not on PATH. Install it with `{agent.install}`.")
    with (
        asyncio.Runner() as runner,
        _serving(agent, model, settings, runner, server_pulls) as backend,
    ):
        if any(warnings(agent, backend)) and os.isatty(0) and os.isatty(2):
            # The agent's screen would hide the warning at once.
            click.confirm(f"Start {agent.title} anyway?", default=True, abort=True, err=True)
        setup = agent.setup(backend)
        env = {**os.environ, **_past_proxies(backend.url), **setup.variables}
        return runner.run(run_in_foreground([program, *setup.arguments, *arguments], env))


def print_settings(
    name: str, arguments: Sequence[str], model: str | None, settings: Settings, server_pulls: bool
) -> int:
    """Prints a shell command that runs the agent on the running server. It shows no key."""
    agent, url = AGENTS[name], settings.address.url
    with (
        asyncio.Runner() as runner,
        _serving(agent, model, settings, runner, server_pulls) as backend,
    ):
        if backend.url != url:
            text = f"These settings need `stoker serve` at {url}. Without --print, none is needed."
            show_note(Note("no-server", text))
        key = _USERS_KEY if settings.api_key else _NO_KEY
        setup = agent.setup(replace(backend, url=url, key=key))
    for variable, value in {**_past_proxies(url), **setup.variables}.items():
        quoted = f'"{value}"' if value == _USERS_KEY else shlex.quote(value)
        show(f"{variable}={quoted} \\")
    show(shlex.join([name, *setup.arguments, *arguments]))
    return 0


def warnings(agent: Agent, backend: Backend) -> Iterator[Note]:
    if agent.calls_tools and "tools" not in backend.capabilities:
        text = (
            f"{backend.model} cannot call tools, so {agent.title} can neither read nor change "
            "files. `stoker recommend` lists models that can."
        )
        yield Note("no-tools", text, "warning")
    if backend.context - backend.reply_tokens < agent.prompt_tokens:
        text = (
            f"{backend.model} has a context of {backend.context:,} tokens, and {agent.title} "
            f"sends about {agent.prompt_tokens:,} before your first word and needs room to reply. "
            "`stoker plan MODEL` says what limits the context."
        )
        yield Note("small-context", text, "warning")


def _past_proxies(url: str) -> dict[str, str]:
    """Agents would send the conversation to the user's HTTP proxy, even on its way to loopback."""
    proxies = getproxies_environment()
    exempt = proxies.pop("no", "")
    if not proxies or exempt == "*":
        return {}
    hosts = ",".join(filter(None, (exempt, urlsplit(url).hostname)))
    return dict.fromkeys(("NO_PROXY", "no_proxy"), hosts)


@contextmanager
def _serving(
    agent: Agent, model: str | None, settings: Settings, runner: asyncio.Runner, server_pulls: bool
) -> Iterator[Backend]:
    """Loads the model on the running server or a private one, and shows what the user must know."""
    store = Store(settings.paths)
    reference = anchored(model, store) if model else _default_model(agent, settings, runner)
    with closing(Connector(settings, runner, show_note, progress_display)) as connector:
        found = connector.find_or_pull(reference, server_pulls=server_pulls)
        engine = choose_engine(settings) if found.local else None
        logging.disable()  # A private server's log would be written over the agent's screen.
        client = connector.connect(found, engine=engine)
        backend = runner.run(_load(client, settings))
        for note in (*runner.run(client.client.notes(client.name)), *warnings(agent, backend)):
            show_note(note)
        yield backend


async def _load(model: ModelClient, settings: Settings) -> Backend:
    capabilities = (await model.describe()).capabilities
    if "completion" not in capabilities:
        raise InputError(f"{model.name} cannot chat. Give a chat model with --model.")
    endpoint = model.client.endpoint
    return Backend(
        endpoint.url,
        endpoint.api_key or _NO_KEY,
        model.name,
        await model.context(),
        capabilities,
        settings.paths.cache / "agents",
    )


def _default_model(agent: Agent, settings: Settings, runner: asyncio.Runner) -> str:
    """Returns a loaded model that suits the agent, or else the newest that does."""
    if runner.run(_is_serving(settings)):
        server = RemoteModels(settings)
        loaded = {model.name for model in server.loaded()}
        models = sorted(server.listed(), key=lambda model: model.name not in loaded)
    else:
        models = [listed(model, settings.go_template) for model in Store(settings.paths).models()]
    needed = "tools" if agent.calls_tools else "completion"
    for model in models:
        if needed in model.capabilities:
            show_note(Note("default-model", f"Using {model.name}. --model chooses another."))
            return model.name
    raise NotFoundError(
        f"None of your models can {'call tools' if agent.calls_tools else 'chat'}. "
        "`stoker recommend` lists some, and --model pulls one that is missing."
    )


async def _is_serving(settings: Settings) -> bool:
    """Waits while the server loads its one model, since it lists none until then."""
    async with Client(Endpoint(settings.address.url)) as client:
        while (health := await client.health(_PROBE_SECONDS)) and health.is_stoker:
            if health.status != HTTPStatus.SERVICE_UNAVAILABLE:
                return True
            await asyncio.sleep(_POLL_SECONDS)
    return False
