"""Parses model names in Ollama's grammar, `[host/][namespace/]model[:tag]`, in any case."""

import functools
import re
from dataclasses import dataclass
from urllib.parse import unquote

from stoker.errors import InputError

DEFAULT_HOST = "registry.ollama.ai"
DEFAULT_NAMESPACE = "library"
DEFAULT_TAG = "latest"
HUB_HOST = "hf.co"
_HOST_ALIASES = {
    "ollama.com": DEFAULT_HOST,
    "huggingface.co": HUB_HOST,
    "www.huggingface.co": HUB_HOST,
}
_MAX_LENGTH = 1000
_LONGEST_HUB_TAG = 240

# No part can be empty, hold a separator or start with a dot, so each is safe as a file name.
_NAME = re.compile(
    r"(?:(?:(?P<host>\w[\w.:-]{0,249})/)?(?P<namespace>\w[\w-]{0,79})/)?"
    r"(?P<model>\w[\w.-]{0,79})(?::(?P<tag>\w[\w.-]{0,79}))?",
    re.ASCII,
)
# Hugging Face allows longer names than Ollama does, and a tag there may be a file's name.
_HUB_NAME = re.compile(
    r"(?P<namespace>\w[\w.-]{0,95})/(?P<model>\w[\w.-]{0,95})"
    rf"(?::(?P<tag>\w[\w.-]{{0,{_LONGEST_HUB_TAG - 1}}})"
    r"|/(?:tree|blob|resolve)/(?P<revision>[^/]+)(?:/(?P<path>.+))?)?",
    re.ASCII,
)
_HUB_REPOSITORY = re.compile(
    r"(?!library/|converted/|hf\.co/)\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?(?<!\.gguf)", re.ASCII
)


@dataclass(frozen=True)
class Name:
    host: str
    namespace: str
    model: str
    tag: str

    def __str__(self) -> str:
        """Returns the name as listings show it: with its tag, and without default parts."""
        parts = [self.host, self.namespace, self.model]
        if self.host.lower() == DEFAULT_HOST:
            parts = parts[2:] if self.namespace.lower() == DEFAULT_NAMESPACE else parts[1:]
        return f"{'/'.join(parts)}:{self.tag}"

    @property
    def is_on_hub(self) -> bool:
        return self.host == HUB_HOST

    @property
    def repository(self) -> str:
        return f"{self.namespace}/{self.model}"

    @property
    def chosen_tag(self) -> str | None:
        return None if self.tag.lower() == DEFAULT_TAG else self.tag


@functools.lru_cache(maxsize=256)  # Each request parses its model's name several times.
def parse_name(text: str) -> Name:
    if len(text) > _MAX_LENGTH:
        raise InputError(f"A model name has at most {_MAX_LENGTH} characters. Check the name.")
    bare = re.sub(r"(?i)^https?://", "", text.strip())
    # Ollama's clients may add `:local` to a tag, to say that it is no cloud model.
    bare = re.sub(r"(?i)(:[^:/]+):local$", r"\1", bare)
    if is_hub_address(text):
        return _parse_hub_name(text, bare.partition("/")[2])
    match = _NAME.fullmatch(bare)
    if match is None:
        raise InputError(
            f"{text!r} is not a valid model name. Use [NAMESPACE/]MODEL[:TAG], each part of up "
            "to 80 letters, digits, '_', '-' and '.', not starting with '-' or '.'."
        )
    return Name(
        canonical_host(match["host"] or DEFAULT_HOST),
        match["namespace"] or DEFAULT_NAMESPACE,
        match["model"],
        match["tag"] or DEFAULT_TAG,
    )


def plain_name(name: str) -> str:
    """Returns one spelling for all spellings of a name. What is no name stays as it is."""
    try:
        return str(parse_name(name)).lower()
    except InputError:
        return name


def is_hub_address(text: str) -> bool:
    host, slash, _ = re.sub(r"^https?://", "", text.strip().lower()).partition("/")
    return bool(slash) and canonical_host(host) == HUB_HOST


def with_hub_hint(message: str, reference: str) -> str:
    """Adds to a failure's message the host that `ORG/REPO`, as copied from Hugging Face, lacks."""
    if not _HUB_REPOSITORY.fullmatch(reference):
        return message
    return f"{message.rstrip('.')}. If it is on Hugging Face, its name is hf.co/{reference}."


def canonical_host(host: str) -> str:
    return _HOST_ALIASES.get(host.lower(), host)


def file_tag(path: str) -> str:
    """Returns the tag that stands for one file of a repository."""
    return re.sub(r"^\W|[^\w.-]", "_", path[-_LONGEST_HUB_TAG:], flags=re.ASCII)


def _parse_hub_name(text: str, rest: str) -> Name:
    """Parses `ORG/REPO[:TAG]`, or the address of a repository's page or of one of its files."""
    match = _HUB_NAME.fullmatch(re.split(r"[?#]", rest)[0].rstrip("/"))
    if match is None:
        raise InputError(f"{text!r} is not a valid model name. Use hf.co/ORG/REPO[:QUANT].")
    tag = match["tag"] or (file_tag(unquote(match["path"])) if match["path"] else DEFAULT_TAG)
    name = Name(HUB_HOST, match["namespace"], match["model"], tag)
    if match["revision"] not in (None, "main"):
        raise InputError(
            f"A model name cannot hold a revision. Run `stoker pull {name} --revision "
            f"{unquote(match['revision'])}`, then use the name {name}."
        )
    return name
