"""Taking what is private out of a text that is to be published."""

import re
from collections.abc import Iterable, Iterator, Mapping

HIDDEN = "[hidden]"
_SECRET_NAME = re.compile("KEY|TOKEN|AUTH|SECRET|PASS|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 4
_PATTERNS = (
    (re.compile(r"(?<=://)[^/\s]+@"), f"{HIDDEN}@"),
    (re.compile(r"\b(?:hf_|sk-|ghp_)[\w-]{16,}|\b(?:GPU|MIG)-[0-9a-f-]{36}"), HIDDEN),
    (re.compile(r"(?<![\w.~-])/(?:home|Users)/[^/\s'\"]+"), "~"),
    (re.compile(r"\b[A-Za-z]:[\\/]+Users[\\/]+[^/\\\n'\"]+"), "~"),
)
# A number, a word such as q8_0, a list of those, or a model's file.
_PLAIN_VALUE = re.compile(r"[\w.,:+-]{1,40}|.*\.gguf")
_TEXT_FLAG = re.compile(
    "key|token|auth|prompt|message|alias|template|grammar|schema", re.IGNORECASE
)
_FLAG = re.compile(r"--?[a-z][a-z0-9_-]*", re.IGNORECASE)


def secrets_in(environ: Mapping[str, str]) -> list[str]:
    """With the parts of a list of keys, or of USER:PASSWORD@HOST."""
    values = (value for name, value in environ.items() if _SECRET_NAME.search(name))
    parts = (part.strip("\"' ") for value in values for part in (value, *re.split("[,:@]", value)))
    return [part for part in parts if len(part) >= _SHORTEST_SECRET and not part.isdecimal()]


def redacted(
    text: str, secrets: Iterable[str], homes: Iterable[str], names: Mapping[str, str]
) -> str:
    """`names` maps each private name to what stands for it."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    for home in sorted((home for home in homes if home.strip("/\\")), key=len, reverse=True):
        text = re.sub(rf"{re.escape(home)}(?![\w-])", "~", text)
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    for name, word in names.items():
        if name:
            text = re.sub(
                rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", word, text, flags=re.IGNORECASE
            )
    return text


def shown_variable(name: str, value: str) -> str:
    is_private = _SECRET_NAME.search(name) or _TEXT_FLAG.search(name) or " " in value.strip()
    return f"{name}={HIDDEN if is_private else value}"


def shown_words(words: Iterable[str]) -> Iterator[str]:
    """Of a command line. Any value that could be a prompt or a key is left out."""
    flag = ""
    for word in words:
        if _FLAG.fullmatch(word):
            flag = word
        elif flag == "-p" or _TEXT_FLAG.search(flag) or not (_is_plain(word) or flag in ("", "-m")):
            word = HIDDEN
        yield word


def _is_plain(word: str) -> bool:
    return _PLAIN_VALUE.fullmatch(word) is not None
