"""Where stoker's replies may differ from Ollama's. docs/from-ollama.md lists the same."""

from tests.support.ollama_cases import CASES


def _starting(*openings):
    return [name for name in CASES if name.startswith(openings)]


_BAD_VALUES = [*_starting("chat bad option"), "chat bad format", "generate bad template"]
_FOREIGN = ["origin foreign", "origin lookalike", "origin extension", "preflight foreign"]

DIFFERENCES = {
    "A caller's fault is 400": (_BAD_VALUES, ["HTTP status"]),
    "A long input is embedded whole": (
        ["embed cut", "embeddings too long"],
        [r"prompt_eval_count|HTTP status|error|embedding\[\]"],
    ),
    "Errors name the field": (
        [
            *_starting("chat malformed", "generate malformed"),
            *_BAD_VALUES,
            "chat keep_alive without a unit",
        ],
        ["error"],
    ),
    "404 and 405 are JSON": (
        ["unknown route", *_starting("method get", "method post")],
        ["content type", "text", "error"],
    ),
    "403 says why": ([*_FOREIGN, "host foreign", "host public address"], ["content type", "error"]),
    "An image needs vision": (
        ["chat image without vision"],
        [
            "HTTP status",
            "error",
            r"model|created_at|message\..*|done.*|.*_(count|duration)",
        ],
    ),
    "Listings say more": (
        ["tags"],
        [r"models\[\]\.capabilities\[\]", r"models\[\]\.details\.(context|embedding)_length"],
    ),
}
"""By name: the cases, and patterns for the aspects that differ in every one of them."""
