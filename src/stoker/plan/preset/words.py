"""EXTRA_ARGS: its words, and the flags among them as the rules see them."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stoker.facts.launch import Option
from stoker.facts.preset import Preset
from stoker.plan.arguments import render

# A quote that is never closed runs to the end. A backslash is ordinary, for Windows paths.
_PIECE = re.compile(r""""([^"]*)"?|'([^']*)'?|([^ \t\r\n"']+)""")
_WORD = re.compile(f"(?:{_PIECE.pattern})+")
_FLAG = re.compile(r"--?[A-Za-z]")
_ALIASES = (
    "-c --ctx-size",
    "-ngl --n-gpu-layers --gpu-layers",
    "-np --parallel",
    "-t --threads",
    "-tb --threads-batch",
    "-ctk --cache-type-k",
    "-ctv --cache-type-v",
    "-ot --override-tensor",
    "-cmoe --cpu-moe",
    "-ncmoe --n-cpu-moe",
    "-ncffn --n-cpu-ffn",
    "-sm --split-mode",
    "-ts --tensor-split",
    "-dev --device",
    "-fit --fit",
    "-fitt --fit-target",
    "-fa --flash-attn",
    "-cram --cache-ram",
    "-mm --mmproj",
    "-lm --load-mode",
    "-bs --backend-sampling",
    "-kvo --kv-offload",
    "-nkvo --no-kv-offload",
    "-ctxcp --ctx-checkpoints --swa-checkpoints",
    "-cms --checkpoint-min-step",
)
_SHORT_FORM = {name: row.split()[0] for row in _ALIASES for name in row.split()}


def split_words(text: str) -> list[str]:
    words = (_PIECE.findall(word[0]) for word in _WORD.finditer(text))
    return ["".join("".join(piece) for piece in pieces) for pieces in words]


def with_options(preset: Preset, options: Iterable[Option]) -> dict[str, str]:
    """The preset with `options` after its own EXTRA_ARGS, where they win."""
    words = [*split_words(preset.get("EXTRA_ARGS", "")), *render(options)]
    return {**preset, "EXTRA_ARGS": shlex.join(words)} if words else dict(preset)


@dataclass(frozen=True)
class Words:
    """A flag is found under any of its aliases, as `--flag value` or `--flag=value`."""

    words: Sequence[str]

    def has(self, *flags: str) -> bool:
        return bool(self._find(flags))

    def last(self, *flags: str) -> str:
        """Which of `flags` comes last, in its short form."""
        return next((flag for flag, _ in reversed(self._find(flags))), "")

    def values(self, *flags: str) -> list[str]:
        return [value for _, value in self._find(flags)]

    def value(self, *flags: str) -> str:
        return next(reversed(self.values(*flags)), "")

    def starting(self, *prefixes: str) -> str:
        return next((word for word in self.words if word.startswith(prefixes)), "")

    def options(self) -> list[Option]:
        groups: list[list[str]] = []
        for word in self.words:
            if _FLAG.match(word) or not groups:
                groups.append([])
            groups[-1].append(word)
        return [Option(flag, tuple(values), "user") for flag, *values in groups]

    def _find(self, flags: Iterable[str]) -> list[tuple[str, str]]:
        wanted = {_SHORT_FORM.get(flag, flag) for flag in flags}
        found = []
        for word, following in zip(self.words, [*self.words[1:], ""], strict=False):
            name, equals, attached = word.partition("=")
            if (flag := _SHORT_FORM.get(name, name)) in wanted:
                found.append((flag, (attached if equals else following).strip()))
        return found
