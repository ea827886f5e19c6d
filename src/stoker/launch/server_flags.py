"""llama-server's flags that concern the server or the choice of model, and so are stoker's."""

from collections.abc import Iterable

from stoker.errors import InputError
from stoker.launch.flags import Flag, Flags, Option


def _flag(names: str, hint: str, variable: str | None, description: str, no: str = "") -> Flag:
    return Flag(tuple(names.split()), tuple(no.split()), hint, variable, description)


SERVER_FLAGS = (
    _flag("-m --model", "MODEL", "LLAMA_ARG_MODEL", "A stored name, a GGUF file or a folder."),
    _flag("-hf -hfr --hf-repo", "ORG/REPO[:QUANT]", "LLAMA_ARG_HF_REPO", "Pull it if need be."),
    _flag("-hff --hf-file", "FILE", "LLAMA_ARG_HF_FILE", "The file in that repository."),
    _flag("-hft --hf-token", "TOKEN", "HF_TOKEN", "For private and gated repositories."),
    _flag("--offline", "", "LLAMA_ARG_OFFLINE", "Download nothing."),
    _flag("-mm --mmproj", "FILE", "LLAMA_ARG_MMPROJ", "The projector for images or audio."),
    _flag(
        "--mmproj-auto",
        "",
        "LLAMA_ARG_MMPROJ_AUTO",
        "Whether to load a stored model's projector.",
        no="--no-mmproj-auto --no-mmproj",
    ),
    _flag("-a --alias", "NAME,...", "LLAMA_ARG_ALIAS", "The model's name in the API."),
    _flag("--host", "HOST,...", "LLAMA_ARG_HOST", "Addresses, or socket paths ending in .sock."),
    _flag("--port", "PORT", "LLAMA_ARG_PORT", "11434 unless STOKER_HOST says otherwise."),
    _flag("--api-key", "KEY,...", "LLAMA_API_KEY", "Keys that callers must send."),
    _flag("--api-key-file", "FILE", "LLAMA_ARG_API_KEY_FILE", "Such keys, one on each line."),
    _flag("--api-prefix", "PATH", "LLAMA_ARG_API_PREFIX", "Serve every route below this path."),
    _flag(
        "--cors-origins",
        "ORIGIN,...",
        "LLAMA_ARG_CORS_ORIGINS",
        "The only other pages that may call, or localhost for none.",
    ),
    _flag("--ssl-cert-file", "FILE", "LLAMA_ARG_SSL_CERT_FILE", "Serve HTTPS with this PEM file."),
    _flag("--ssl-key-file", "FILE", "LLAMA_ARG_SSL_KEY_FILE", "The key for that certificate."),
    _flag("--media-path", "FOLDER", None, "Let requests name its files by file:// URLs."),
    _flag("--media-allow-urls", "", None, "Fetch the public http(s) URLs of requests' media."),
    _flag(
        "--media-allow-private-urls",
        "",
        "LLAMA_ARG_MEDIA_ALLOW_PRIVATE_URLS",
        "Fetch those at local and private addresses too.",
    ),
    _flag("--models-max", "N", "LLAMA_ARG_MODELS_MAX", "The most models loaded at once."),
    _flag("--models-dir", "FOLDER", "LLAMA_ARG_MODELS_DIR", "Serve its GGUF files too."),
    _flag("--models-preset", "FILE", "LLAMA_ARG_MODELS_PRESET", "An INI file of models and flags."),
    _flag(
        "--models-autoload",
        "",
        "LLAMA_ARG_MODELS_AUTOLOAD",
        "Whether a request loads its model.",
        no="--no-models-autoload",
    ),
    _flag("--require-gpu", "", None, "Refuse a model that would run on the CPU."),
    _flag(
        "--ui --webui", "", "LLAMA_ARG_UI", "Whether to serve the page.", no="--no-ui --no-webui"
    ),
    _flag("--log-disable", "", None, "Log only warnings and errors."),
    _flag("--log-jsonl", "", "LLAMA_ARG_LOG_JSONL", "Log as JSON lines.", no="--no-log-jsonl"),
)

_NO_CHAT_APP = "stoker serves its own page, not llama-server's."
_FIXED_CORS = "an allowed origin may use every method and header."
# Accepted so that existing command lines work; the description says why nothing changes.
WITHOUT_EFFECT = (
    _flag("--ui-config --webui-config", "JSON", "LLAMA_ARG_UI_CONFIG", _NO_CHAT_APP),
    _flag("--ui-config-file --webui-config-file", "FILE", "LLAMA_ARG_UI_CONFIG_FILE", _NO_CHAT_APP),
    _flag("--cors-methods", "LIST", "LLAMA_ARG_CORS_METHODS", _FIXED_CORS),
    _flag("--cors-headers", "LIST", "LLAMA_ARG_CORS_HEADERS", _FIXED_CORS),
    _flag(
        "--cors-credentials",
        "",
        "LLAMA_ARG_CORS_CREDENTIALS",
        "stoker has no cookies, and a page may send its key.",
        no="--no-cors-credentials",
    ),
    _flag(
        "--models-memory-margin",
        "N",
        "LLAMA_ARG_MODELS_MEMORY_MARGIN",
        "memory is always counted; see --fit-target.",
    ),
    _flag(
        "-to --timeout",
        "N",
        "LLAMA_ARG_TIMEOUT",
        "STOKER_CLIENT_TIMEOUT sets how long a client may take.",
    ),
    _flag(
        "--sse-ping-interval",
        "N",
        "LLAMA_ARG_SSE_PING_INTERVAL",
        "a silent stream is pinged every 30 seconds.",
    ),
    _flag(
        "--slot-save-path",
        "PATH",
        "LLAMA_ARG_SLOT_SAVE_PATH",
        "callers cannot save or restore slots.",
    ),
    _flag(
        "--props", "", "LLAMA_ARG_ENDPOINT_PROPS", "callers cannot change the engine's properties."
    ),
    _flag("--reuse-port", "", "LLAMA_ARG_REUSE_PORT", "the port is not shared."),
)
OWN_FLAGS = Flags([*SERVER_FLAGS, *WITHOUT_EFFECT])
# Each pair answers one question in two ways.
_RIVALS = (("--model", "--hf-repo"), ("--api-key", "--api-key-file"), ("--mmproj", "--mmproj-auto"))

_GIVES_ACCESS = "It would give callers this machine's files or network; remove it."
_DOWNLOAD_FIRST = "Download the file, then give its path; or use -hf."
_NAMES_A_MODEL = "can download weights"
"""What the help says of shorthands such as --gpt-oss-20b-default, which would replace any model."""
REFUSED_FLAGS = {
    **dict.fromkeys(
        (
            "--tools",
            "--tools-runtime",
            "--allow-unauthenticated-tools",
            "--agent",
            "--mcp-servers-config",
            "--mcp-servers-json",
            "--ui-mcp-proxy",
            "--webui-mcp-proxy",
            "--ui-mcp-proxy-allow-private-urls",
            "--path",
            "--connect",
            "--connect-code",
        ),
        _GIVES_ACCESS,
    ),
    **dict.fromkeys(("--model-url", "--mmproj-url", "--docker-repo"), _DOWNLOAD_FIRST),
    **dict.fromkeys(("--version", "--list-devices"), "`stoker engine list` shows that."),
    "--completion-bash": "`stoker completion bash` prints stoker's own.",
    "--cache-list": "`stoker list` shows the models.",
}


def refuse_unoffered(options: Iterable[Option], engine_flags: Flags) -> None:
    for option in options:
        if option.flag.startswith(("--no-", "-no-")):  # Switching a refused feature off is fine.
            continue
        for advice in filter(None, map(REFUSED_FLAGS.get, engine_flags.spellings(option.flag))):
            raise InputError(f"stoker does not offer {option.named}. {advice}")
        if (flag := engine_flags.get(option.flag)) and _NAMES_A_MODEL in flag.description:
            raise InputError(f"stoker does not offer {option.named}. Name its model with -hf.")


def beneath(weaker: Iterable[Option], stronger: Iterable[Option]) -> list[Option]:
    """Returns `weaker` without the server's options that `stronger` decides. Keys do not add up."""
    decided = {name for option in stronger for name in OWN_FLAGS.spellings(option.flag)}
    rivals = (name for pair in _RIVALS if decided.intersection(pair) for name in pair)
    decided.update([spelling for name in rivals for spelling in OWN_FLAGS.spellings(name)])
    return [o for o in weaker if o.flag not in decided or o.flag not in OWN_FLAGS]
