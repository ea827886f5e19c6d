"""When one launch may use another's snapshots. The engine checks only the shape of a state."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from stoker.launch.flags import Option, read_flags
from stoker.launch.render import render
from stoker.runtime.launch import Launch
from stoker.store.in_place import file_signature, identity_of

# What cannot change the meaning of a saved state. Any other flag, known or not, is in the key.
_IRRELEVANT = re.compile(
    r"""--(no-)?(
        model | alias | ctx-size | parallel | kv-unified | u?batch-size | keep | context-shift
        | threads.* | cpu-.* | poll.* | prio.* | numa | load-mode | mmap | mlock | repack | warmup
        | (n-)?gpu-layers | (n-)?cpu-moe | tensor-split | main-gpu | fit.*
        | cache-(ram|idle-slots) | (ctx-)?checkpoint.* | spec-(type|ngram-.*|draft-[np]-.*)
        | log-.* | verbos.* | metrics | slots | (web)?ui | timeout
        | jinja | chat-template.* | reasoning.* | predict | seed | temp | top-.* | min-p | typical.*
        | repeat-.* | (presence|frequency)-penalty | dry-.* | mirostat.* | xtc-.*
    )""",
    re.VERBOSE,
)
_VARIABLES = ("LLAMA_ATTN_ROT_DISABLE",)


def key_of(launch: Launch) -> str:
    planned, model = launch.plan, launch.model
    flags, environment = read_flags(planned.engine.help), {**os.environ, **planned.env}
    options = [
        option
        for option, _ in render(planned.config.for_launch())
        if not any(map(_IRRELEVANT.fullmatch, flags.spellings(option.flag)))
    ]
    # Such a model's identity is its size and time, which a copy over it can preserve.
    in_place = model.weights if model.origin in ("file", "hf-cache") else ()
    rewrites = [path.stat().st_ctime_ns for path in in_place]
    parts = (
        model.identity,
        rewrites,
        planned.engine.identity,
        # They decide what `--flash-attn auto` comes to, and so the layout of the values.
        [device.name for device in planned.devices if device.use.kv],
        1 if planned.is_unified else planned.slots,
        [environment.get(name) for name in _VARIABLES],
        [(o.flag, *o.values, *_files(o)) for o in sorted(options, key=lambda o: o.flag)],
    )
    return identity_of(map(str, parts))[:32]


def _files(option: Option) -> Iterator[str]:
    """Projectors, adapters, control vectors and drafts, also in lists of `FILE:SCALE`."""
    for value in option.values:
        for item in dict.fromkeys((value, *value.split(","))):
            for name in (item, item.rpartition(":")[0]):
                with contextlib.suppress(OSError, ValueError):
                    if Path(name).is_file():
                        yield file_signature(Path(name))
