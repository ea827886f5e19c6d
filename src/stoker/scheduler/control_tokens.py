"""The texts that a model's tokenizer turns into control tokens, wherever in a prompt they stand."""

import contextlib
import functools
import re
import struct
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from stoker.errors import InputError
from stoker.gguf.header import MalformedError, TruncatedError, encoded_metadata
from stoker.scheduler.instance import Instance
from stoker.scheduler.launch import Launch

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
# Some files give these another type. The engine knows most of them by name, and obeys them.
_BY_NAME = frozenset(
    b"""
    </s> <eos> <start_of_turn> <end_of_turn> <end_of_utterance> <EOT> [EOT] [EOS] [e~[ <turn|>
    <|im_start|> <|im_end|> <|endoftext|> <|end_of_text|> <|eot_id|> <|eom_id|> <|end|>
    """.split()
)
_BARRED = re.compile(r"[<\[][|\uff5c].+|.+[|\uff5c][>\]]")
_TAG = re.compile(r"<\S+>|\[[/A-Z_]+\]|\u25c1\S+\u25b7")
# Gemma has a token for each of these. They are words that people mean to write.
_HTML = re.compile(
    r"</?(a|b|i|s|u|em|strong|sub|sup|code|blockquote|h[1-6]|table|caption|thead|tbody|tfoot|tr|th"
    r"|td|html|body|img|span|ul|li|div|iframe|footer)>"
)
# What marks a turn, a thought, a call or its result in a template, whether it is a token or not.
_MARKUP = re.compile(
    r"</?[\w:]*(?:think|thought|tool|function_(?:call|res)|observation|SYS)[\w:]*>"
    r"|\[/?(?:INST|THINK|SYSTEM_PROMPT|[A-Z_]*TOOL[A-Z_]*)\]"
)
_LENGTH = struct.Struct("<Q")
_ARRAY_HEAD = struct.Struct("<IIQ")
_REMEMBERED = 64
_reading = threading.Lock()


class Finder:
    """Finds any of many texts in a long one."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = frozenset(text for text in texts if len(text.strip()) > 1)
        lengths, seconds = defaultdict[str, set[int]](set), defaultdict[str, set[str]](set)
        for text in self._texts:
            lengths[text[:2]].add(len(text))
            seconds[text[0]].add(re.escape(text[1:3]))
        self._lengths = {head: sorted(each, reverse=True) for head, each in lengths.items()}
        # A search for one first character is many times faster than one for any of several.
        self._openings = {
            first: re.compile(f"{re.escape(first)}(?={'|'.join(each)})")
            for first, each in seconds.items()
        }
        self.first_characters = "".join(seconds)
        self.longest = max(map(len, self._texts), default=0)

    def occur_in(self, text: str) -> bool:
        return any(self._find(text))

    def spans(self, text: str) -> list[tuple[int, int]]:
        """In order. They may overlap."""
        return sorted(self._find(text))

    def _find(self, text: str) -> Iterator[tuple[int, int]]:
        for first, opening in self._openings.items():
            for match in opening.finditer(text) if first in text else ():
                start = match.start()
                for length in self._lengths[text[start : start + 2]]:
                    if (found := text[start : start + length]) in self._texts:
                        yield start, start + len(found)
                        break


class ControlTokens(Finder):
    def __init__(
        self, ids: Mapping[str, int], markers: Iterable[str] = (), tags: Iterable[str] = ()
    ) -> None:
        """`markers` are texts that the engine obeys although they are no tokens.

        `tags`, such as `<think>`, give structure within a turn. Some are among `ids`.
        """
        super().__init__((*ids, *markers))
        self.ids = frozenset(ids.values())
        self.tags = frozenset(tags)
        self.markup = self.tags - ids.keys()
        """These tags are ordinary text to the tokenizer, and only the model obeys them."""
        self.with_markup = Finder((*self._texts, *self.markup)) if self.markup else self


NO_CONTROL_TOKENS = ControlTokens({})


def of(instance: Instance, template: str = "") -> ControlTokens:
    model = instance.launch.model
    markers = (instance.media_marker,) if instance.abilities.media else ()
    return _with_markers(model.weights[0], model.identity, markers, _markup_of(template))


def read_ahead(launch: Launch) -> None:
    """While the engine loads, so that no request waits for it."""

    def read() -> None:
        with contextlib.suppress(InputError):
            _with_markers(launch.model.weights[0], launch.model.identity, (), frozenset())

    if launch.plan.facts.kind == "generation":
        threading.Thread(target=read, daemon=True).start()


@functools.lru_cache(maxsize=_REMEMBERED)
def _markup_of(template: str) -> frozenset[str]:
    return frozenset(_MARKUP.findall(template))


@functools.lru_cache(maxsize=_REMEMBERED)
def _with_markers(
    path: Path, identity: str, markers: tuple[str, ...], markup: frozenset[str]
) -> ControlTokens:
    with _reading:
        entries = _read(path, identity)
    controls = {text for text, _, is_tag in entries if not is_tag}
    tags = ({text for text, _, _ in entries} | markup) - controls
    return ControlTokens({text: number for text, number, _ in entries}, markers, tags)


@functools.lru_cache(maxsize=_REMEMBERED)
def _read(path: Path, identity: str) -> list[tuple[str, int, bool]]:
    try:
        return list(_control_entries(encoded_metadata(path)))
    except (OSError, struct.error, TruncatedError, MalformedError) as error:
        raise InputError(f"Cannot read the vocabulary of {path}. Check the file.") from error


def _control_entries(metadata: Mapping[str, bytes]) -> Iterator[tuple[str, int, bool]]:
    """Yields a token's text, its id, and whether it is a tag."""
    count, texts = _array(metadata, "tokenizer.ggml.tokens")
    typed, kinds = _array(metadata, "tokenizer.ggml.token_type")
    end, length_at = 0, _LENGTH.unpack_from
    for number, kind in enumerate(struct.unpack(f"<{count}i", kinds) if typed else [0] * count):
        start = end + _LENGTH.size
        end = start + length_at(texts, end)[0]
        is_named = texts[start:end] in _BY_NAME
        if is_named or kind in (_UNKNOWN, _CONTROL, _USER_DEFINED):
            text = texts[start:end].decode(errors="replace")
            if is_named or kind != _USER_DEFINED or _BARRED.fullmatch(text):
                yield text, number, False
            elif _TAG.fullmatch(text) and not _HTML.fullmatch(text):
                yield text, number, True


def _array(metadata: Mapping[str, bytes], key: str) -> tuple[int, bytes]:
    """The number of its items, and their bytes."""
    if key not in metadata:
        return 0, b""
    start = _LENGTH.size + len(key)
    count: int = _ARRAY_HEAD.unpack_from(metadata[key], start)[2]
    return count, metadata[key][start + _ARRAY_HEAD.size :]
