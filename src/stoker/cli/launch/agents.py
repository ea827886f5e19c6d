"""The table of coding agents, and how each is told to use a model on a stoker server.

An agent is given only variables, arguments and files of stoker's own, on top of the user's config.
The key goes only in a variable, since other users can see arguments. No file holds the address,
so a file serves every launch of the same model.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stoker.files import write_atomically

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
