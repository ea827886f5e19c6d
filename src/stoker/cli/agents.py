"""Runs a coding agent on a model of a stoker server, as `stoker launch` does.

An agent is given only variables, arguments and files of stoker's own, on top of the user's config.
The key goes only in a variable, since other users can see arguments. No file holds the address,
so a file serves every launch of the same model.
"""

import asyncio
import hashlib
import json
import logging
import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

import click

from stoker.cli.engine import choose_engine
from stoker.cli.foreground import run_in_foreground
from stoker.cli.terminal import inform, show, show_notes
from stoker.client.endpoint import Endpoint
from stoker.client.http import Client
from stoker.client.management import RemoteModels
from stoker.connect import Connector, anchored
from stoker.describe import listed
from stoker.errors import InputError, NotFoundError
from stoker.files import write_atomically
from stoker.models.store import Store
from stoker.notes import Note
from stoker.settings import Settings

_PROBE_SECONDS = 2
_POLL_SECONDS = 0.2

_NO_KEY = "stoker"
"""Agents insist on a key, even for a server that has none."""
_USERS_KEY = "$STOKER_API_KEY"
_KEY = "STOKER_AGENT_KEY"
_LONGEST_REPLY = 32_000
# On a CPU, the prefill of an agent's first prompt can outlast its usual five or ten minutes.
_TIMEOUT_SECONDS = 3600
_TIMEOUT_MS = 1000 * _TIMEOUT_SECONDS

# The extension reads the key, since pi 0.74 and 1.11 spell a reference to a variable differently.
_PI_EXTENSION = """\
const { STOKER_PI_PROVIDER: provider, STOKER_AGENT_KEY: apiKey } = process.env;
export default (pi) => pi.registerProvider("stoker", { ...JSON.parse(provider), apiKey });
"""


@dataclass(frozen=True)
class Backend:
    """The served model that an agent is to use."""

    url: str
    key: str
    model: str
    context: int
    capabilities: Sequence[str]
    folder: Path
    """Where the files for agents are kept."""

    @property
    def openai_url(self) -> str:
        return f"{self.url}/v1"

    @property
    def reply_tokens(self) -> int:
        """Agents keep this much of the context free, and their defaults can exceed all of it."""
        return min(self.context // 4, _LONGEST_REPLY)

    @property
    def inputs(self) -> list[str]:
        return ["text", "image"] if "vision" in self.capabilities else ["text"]

    def file(self, suffix: str, text: str) -> str:
        """Writes a file that is named by its content, and returns its path."""
        path = self.folder / (hashlib.sha256(text.encode()).hexdigest()[:16] + suffix)
        write_atomically(path, text.encode())
        return str(path)


@dataclass(frozen=True)
class AgentSetup:
    variables: Mapping[str, str]
    arguments: Sequence[str] = ()


@dataclass(frozen=True)
class Agent:
    title: str
    install: str
    prompt_tokens: int
    """About how long its first prompt is, with its tools and no project instructions."""
    setup: Callable[[Backend], AgentSetup]
    calls_tools: bool = True


def run_agent(name: str, arguments: Sequence[str], model: str | None, connector: Connector) -> int:
    """Returns the agent's exit status."""
    agent = AGENTS[name]
    if not (program := shutil.which(name)):
        raise NotFoundError(f"{agent.title} is not on PATH. Install it with `{agent.install}`.")
    backend = _load(agent, model, connector)
    if any(warnings(agent, backend)) and os.isatty(0) and os.isatty(2):
        # The agent's screen would hide the warning at once.
        click.confirm(f"Start {agent.title} anyway?", default=True, abort=True, err=True)
    setup = agent.setup(backend)
    env = {**os.environ, **_past_proxies(backend.url), **setup.variables}
    return connector.runner.run(run_in_foreground([program, *setup.arguments, *arguments], env))


def print_settings(
    name: str, arguments: Sequence[str], model: str | None, connector: Connector
) -> None:
    """Prints a shell command that runs the agent on the running server. It shows no key."""
    agent, url = AGENTS[name], connector.settings.address.url
    backend = _load(agent, model, connector)
    if backend.url != url:
        inform(f"These settings need `stoker serve` at {url}. Without --print, none is needed.")
    key = _USERS_KEY if connector.settings.api_key else _NO_KEY
    setup = agent.setup(replace(backend, url=url, key=key))
    for variable, value in {**_past_proxies(url), **setup.variables}.items():
        quoted = f'"{value}"' if value == _USERS_KEY else shlex.quote(value)
        show(f"{variable}={quoted} \\")
    show(shlex.join([name, *setup.arguments, *arguments]))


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


def _load(agent: Agent, reference: str | None, connector: Connector) -> Backend:
    """Loads the model on the running server or a private one, and shows what the user must know."""
    settings, run = connector.settings, connector.runner.run
    reference = anchored(reference, settings) if reference else _default_model(agent, connector)
    found = connector.find_or_pull(reference)
    engine = choose_engine(settings) if found.local else None
    logging.disable()  # A private server's log would be written over the agent's screen.
    model = connector.connect(found, engine=engine)
    capabilities = run(model.describe()).capabilities
    if "completion" not in capabilities:
        raise InputError(f"{model.name} cannot chat. Give a chat model with --model.")
    url, key = model.client.url, model.client.endpoint.api_key or _NO_KEY
    context, folder = run(model.context()), settings.paths.cache / "agents"
    backend = Backend(url, key, model.name, context, capabilities, folder)
    show_notes(*run(model.client.notes(model.name)), *warnings(agent, backend))
    return backend


def _default_model(agent: Agent, connector: Connector) -> str:
    """Returns a loaded model that suits the agent, or else the newest that does."""
    settings = connector.settings
    if connector.runner.run(_is_serving(settings)):
        server = RemoteModels(settings)
        loaded = {model.name for model in server.loaded()}
        models = sorted(server.listed(), key=lambda model: model.name not in loaded)
    else:
        models = [listed(model, settings.go_template) for model in Store(settings.paths).models()]
    needed = "tools" if agent.calls_tools else "completion"
    for model in models:
        if needed in model.capabilities:
            inform(f"Using {model.name}. --model chooses another.")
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


def _claude(backend: Backend) -> AgentSetup:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU"))
    clouds = (f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY"))
    timeouts = ("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS")
    variables = {
        "ANTHROPIC_BASE_URL": backend.url,
        "ANTHROPIC_AUTH_TOKEN": backend.key,
        # Otherwise an address or a key in the user's settings.json wins over these variables.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        **dict.fromkeys(["ANTHROPIC_API_KEY", *clouds], ""),
        **dict.fromkeys(["ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL"], backend.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(backend.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(backend.reply_tokens),
        **dict.fromkeys(timeouts, str(_TIMEOUT_MS)),
    }
    # In auto mode the model judges which commands are safe, and a small one is no judge.
    return AgentSetup(variables, ["--settings", json.dumps({"disableAutoMode": "disable"})])


def _codex(backend: Backend) -> AgentSetup:
    config = {
        "model": backend.model,
        "model_context_window": backend.context,
        "model_provider": "stoker",
        "model_providers.stoker.name": "stoker",
        "model_providers.stoker.base_url": backend.openai_url,
        "model_providers.stoker.env_key": _KEY,
        "model_providers.stoker.stream_idle_timeout_ms": _TIMEOUT_MS,
        "web_search": "disabled",  # It runs on OpenAI's servers.
    }
    # JSON's strings and numbers are also TOML's.
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in config.items())
    return AgentSetup({_KEY: backend.key}, [word for pair in pairs for word in ("-c", pair)])


def _opencode(backend: Backend) -> AgentSetup:
    model = {
        "limit": {"context": backend.context, "output": backend.reply_tokens},
        "modalities": {"input": backend.inputs, "output": ["text"]},
        "reasoning": "thinking" in backend.capabilities,
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": backend.openai_url, "apiKey": f"{{env:{_KEY}}}", "timeout": False},
        "models": {backend.model: model},
    }
    name = f"stoker/{backend.model}"
    config = {"provider": {"stoker": provider}, "model": name, "small_model": name}
    return AgentSetup({_KEY: backend.key, "OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def _qwen(backend: Backend) -> AgentSetup:
    generation = {"contextWindowSize": backend.context, "timeout": _TIMEOUT_MS}
    defaults = json.dumps({"model": {"generationConfig": generation}})
    variables = {
        "OPENAI_BASE_URL": backend.openai_url,
        "OPENAI_API_KEY": backend.key,
        "QWEN_CODE_MAX_OUTPUT_TOKENS": str(backend.reply_tokens),
        "QWEN_CODE_SYSTEM_DEFAULTS_PATH": backend.file(".json", defaults),
    }
    return AgentSetup(variables, ["--auth-type", "openai", "--model", backend.model])


def _pi(backend: Backend) -> AgentSetup:
    model = {
        "id": backend.model,
        "name": backend.model,
        "contextWindow": backend.context,
        "maxTokens": backend.reply_tokens,
        "input": backend.inputs,
        "reasoning": "thinking" in backend.capabilities,
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
    }
    provider = {
        "api": "openai-completions",
        "baseUrl": backend.openai_url,
        "models": [model],
    }
    extension = backend.file(".js", _PI_EXTENSION)
    return AgentSetup(
        {_KEY: backend.key, "STOKER_PI_PROVIDER": json.dumps(provider)},
        ["--extension", extension, "--provider", "stoker", "--model", backend.model],
    )


def _aider(backend: Backend) -> AgentSetup:
    name = f"openai/{backend.model}"
    facts = {
        "litellm_provider": "openai",
        "mode": "chat",
        "max_input_tokens": backend.context,
        "max_output_tokens": backend.reply_tokens,
        "supports_vision": "vision" in backend.capabilities,
    }
    options = {
        **dict.fromkeys(("--model", "--weak-model", "--editor-model"), name),
        "--openai-api-base": backend.openai_url,
        "--model-metadata-file": backend.file(".json", json.dumps({name: facts})),
        "--timeout": str(_TIMEOUT_SECONDS),
    }
    return AgentSetup(
        {"AIDER_OPENAI_API_KEY": backend.key}, [word for pair in options.items() for word in pair]
    )


_NPM = "npm install -g"
AGENTS = {
    "claude": Agent("Claude Code", f"{_NPM} @anthropic-ai/claude-code", 12_000, _claude),
    "codex": Agent("Codex", f"{_NPM} @openai/codex", 9_000, _codex),
    "opencode": Agent("opencode", f"{_NPM} opencode-ai", 7_000, _opencode),
    "qwen": Agent("Qwen Code", f"{_NPM} @qwen-code/qwen-code", 17_000, _qwen),
    "pi": Agent("pi", f"{_NPM} @earendil-works/pi-coding-agent", 1_500, _pi),
    "aider": Agent("aider", "pipx install aider-chat", 600, _aider, calls_tools=False),
}
"""Each agent by the name of its program."""
