"""Patterns for requests: their speed, and how much of each prompt came from the KV cache."""

import re
from dataclasses import replace

from stoker.doctor.patterns.devices import add_backends
from stoker.doctor.patterns.log import DURATION, NUMBER, LogState, Match, Patterns, seconds

PATTERNS = Patterns()

# Below this many tokens, starting again costs too little to matter.
_LONG_PROMPT = 512
_TEMPLATE_TOKENS = 32
_MOST_GROWTH = 1.5
_LITTLE_REUSE = 0.05
_AGENT_PROMPT = 8192
_AGENT_GROWTH = 1.1
# A prompt that is truncated keeps about half the context, so no answer to it takes this share.
_RUNAWAY = 0.75
_HELD = re.compile(r"stop processing: n_\w+ = (\d{1,9})")
_SLOT = re.compile(r"\bid\s+(\d+)\s")


@PATTERNS.on(rf"\bload time = ({NUMBER}) ms")
def _load_time(log: LogState, match: Match) -> None:
    if not log.run.says("started", "timed"):
        log.run.load_seconds = log.fact(float(match[1]) / 1000)


@PATTERNS.on(rf"(prompt )?\beval time = ({NUMBER}) ms(?:.*, ({NUMBER}) tokens per second)?")
def _evaluation_time(log: LogState, match: Match) -> None:
    run, load = log.run, log.run.load_seconds
    # Some builds count the first prompt as part of the load.
    if match[1] and load and "load time" in load.evidence.text and not run.says("timed"):
        run.load_seconds = replace(load, value=max(load.value - float(match[2]) / 1000, 0))
    if not run.says("timed"):
        log.note("timed")
    if match[3]:
        _rate(log, float(match[3]), is_prompt=bool(match[1]))


@PATTERNS.on(rf"(prompt )?\beval rate: ({NUMBER}) tokens/s")
def _evaluation_rate(log: LogState, match: Match) -> None:
    _rate(log, float(match[2]), is_prompt=bool(match[1]))


def _rate(log: LogState, rate: float, *, is_prompt: bool) -> None:
    if is_prompt:
        log.run.prompt_rate = log.fact(rate)
    else:
        log.run.generation_rate = log.fact(rate)
    if not log.run.says("ready"):
        log.note("ready")


@PATTERNS.on(*(rf"\| {test}\s*\d+(?: @ d\d+)? \| ({NUMBER}) \S" for test in ("pp", "tg")))
def _benchmark_row(log: LogState, match: Match) -> None:
    _rate(log, float(match[1]), is_prompt="pp" in match[0])
    cells = [cell.strip() for cell in log.text.split("|")]
    if len(cells) > 5:
        log.run.model = log.fact(cells[1][:100])
        add_backends(log, *cells[4].split(","))


@PATTERNS.on(
    rf"\[GIN\][^|]*\| (\d+) \| ({DURATION}) \|[^|]*\| POST"
    r'(?! "/api/(?:show|pull|push|create|blobs))'
)
def _request(log: LogState, match: Match) -> None:
    run = log.run
    if match[1] == "200":
        log.postpone(_answered, match)
        return
    if match[1] == "500":
        log.note("failure")
    if run.says("load-abandoned", "slow-load") and not run.load_seconds:
        run.load_seconds = log.fact(seconds(match[2]))


def _answered(log: LogState, match: Match) -> None:
    log.run.request_seconds = log.fact(seconds(match[2]))


@PATTERNS.on(r"loading cache slot\W.*cache=(\d{1,9}) prompt=(\d{1,9}) used=(\d{1,9})")
def _cache_slot(log: LogState, match: Match) -> None:
    cached, prompt, used = map(int, match.groups())
    if _continues(cached, prompt) and used <= _TEMPLATE_TOKENS:
        log.note("prompt-cache-miss")
    _count_prompt(log, prompt, used, growth=_TEMPLATE_TOKENS)


def _continues(earlier: int, prompt: int) -> bool:
    """Whether the sizes are those of two turns of one conversation."""
    return earlier >= _LONG_PROMPT and 0.9 * earlier <= prompt <= _MOST_GROWTH * earlier


def _count_prompt(log: LogState, tokens: int, reused: int, growth: int = 0) -> None:
    """Judges a prompt by its size, where no line says how much it shares with the last."""
    log.is_counted = True
    earlier, log.prompt_tokens = log.prompt_tokens, tokens
    held, log.held_tokens = log.held_tokens, 0
    is_lost = reused <= max(_TEMPLATE_TOKENS, _LITTLE_REUSE * tokens)
    if is_lost and _AGENT_PROMPT <= held < tokens <= _AGENT_GROWTH * held:
        log.note("long-turn-restarted")
    if earlier >= _LONG_PROMPT and tokens >= _LONG_PROMPT:
        is_restart = is_lost and earlier + growth <= tokens <= _MOST_GROWTH * earlier
        log.note("prompt-restarted" if is_restart else "other-long-prompt")


@PATTERNS.on(r"new prompt, n_ctx_slot.*(?:n_prompt_tokens|task\.n_tokens) = (\d{1,9})")
def _new_prompt(log: LogState, match: Match) -> None:
    log.run.forget("nothing-to-reuse")
    log.new_tokens, log.reused = int(match[1]), None


@PATTERNS.on(
    r"in cache: (\d{1,9}) tokens \| to process: (\d{1,9}) tokens",
    r"(\d{1,9}) prefix-match hit, remaining (\d{1,9}) prompt tokens",
)
def _reused_and_new(log: LogState, match: Match) -> None:
    log.new_tokens = int(match[1]) + int(match[2])
    log.reused = None
    _reuses(log, int(match[1]))


@PATTERNS.on(r"Cache reuse summary: (\d{1,9})/(\d{1,9}) of prompt")
def _reuse_summary(log: LogState, match: Match) -> None:
    _count_prompt(log, int(match[2]), int(match[1]))


def _reuses(log: LogState, tokens: int) -> None:
    """Each batch of a prompt has such a line, and the first one counts."""
    if log.reused is None:
        log.reused = tokens
        if log.new_tokens:
            _count_prompt(log, log.new_tokens, tokens)


@PATTERNS.on(r"n_past = (\d{1,9}), (?:slot\.prompt\.|cache_)tokens\.size\(\) = (\d{1,9})")
def _common_start(log: LogState, match: Match) -> None:
    common, cached = int(match[1]), int(match[2])
    is_another_conversation = cached < _LONG_PROMPT or 0 < log.new_tokens < cached / 2
    if common <= _TEMPLATE_TOKENS and is_another_conversation:
        log.note("nothing-to-reuse")


@PATTERNS.on(r"checking checkpoint with .* against 0\b")
def _shares_less_than_window(log: LogState, match: Match) -> None:
    if 0 < log.new_tokens < _LONG_PROMPT:
        log.note("nothing-to-reuse")


@PATTERNS.on(
    r"forcing full prompt re-",
    r"failed to truncate tokens with position .* clearing the",
    r"re-evaluating full prompt",
)
def _forced_miss(log: LogState, match: Match) -> None:
    if not log.run.says("nothing-to-reuse"):
        log.note("prompt-cache-miss")


@PATTERNS.on(r"erased invalidated context checkpoint \(pos_min = \d{4}")
def _had_the_prompt(log: LogState, match: Match) -> None:
    log.note("had-the-prompt")


@PATTERNS.on(
    r"selected slot by (?:LCP|lcs) similarity.*(?:sim_best|similarity) = (?:0\.[6-9]|1\.0)"
)
def _similar_slot(log: LogState, match: Match) -> None:
    log.run.forget("had-the-prompt")
    log.note("had-the-prompt", slot=_slot(log))


def _slot(log: LogState) -> str:
    return slot[1] if (slot := _SLOT.search(log.text)) else ""


def _missed_in_slot(log: LogState) -> None:
    had = log.run.messages.get("had-the-prompt")
    if had and had.values.get("slot") == _slot(log):
        log.run.note("prompt-cache-miss", had.quotes[0])
        log.note("prompt-cache-miss")


@PATTERNS.on(r"prompt processing, n_tokens = \d+, progress = 0\.[0-2]")
def _early_progress(log: LogState, match: Match) -> None:
    """In this wording, progress counts the tokens from the cache too."""
    _missed_in_slot(log)


@PATTERNS.on(
    r"memory_seq_rm \[(\d{1,9}), end",
    r"kv cache rm\W+(\d{1,9}), end",
    r"kv cache rm \[p0, end.*\bp0\W{1,2}(\d{1,9})",
)
def _resumes_at(log: LogState, match: Match) -> None:
    run = log.run
    if match[1] == "0" and run.says("had-the-prompt") and not run.says("nothing-to-reuse"):
        run.note("prompt-cache-miss", run.quotes("had-the-prompt")[0])
        log.note("prompt-cache-miss")
    _reuses(log, int(match[1]))
    run.forget("had-the-prompt")


@PATTERNS.on(r"(prompt )?\beval time = [\d.]+ ms / (\d{1,9}) tokens")
def _evaluated(log: LogState, match: Match) -> None:
    tokens = int(match[2])
    log.evaluated = (tokens, 0) if match[1] else (log.evaluated[0], tokens)
    if match[1]:
        if log.reused is not None and not log.new_tokens:  # In 2024, no line gave a prompt's size.
            _count_prompt(log, log.reused + tokens, log.reused)
        log.new_tokens, log.reused = 0, None


@PATTERNS.on(r"\btruncated\s*=\s*(?:1|true)\b")
def _truncated(log: LogState, match: Match) -> None:
    """The server also says this of an answer that ran on to the end of the context."""
    held, answer = _HELD.search(log.text), log.evaluated[1]
    if not (held and _RUNAWAY * int(held[1]) < answer <= int(held[1])):
        log.note("prompt-truncated", match)


@PATTERNS.on(r"stop processing: n_\w+ = (\d{1,9})")
def _request_ends(log: LogState, match: Match) -> None:
    """At its usual level, a recent server shows a miss only by how many tokens it evaluated."""
    if log.evaluated[0] >= _LONG_PROMPT and sum(log.evaluated) >= int(match[1]):
        _missed_in_slot(log)
    if log.evaluated[1] and not log.is_counted:
        tokens = int(match[1]) + 1 - log.evaluated[1]
        _count_prompt(log, tokens, tokens - log.evaluated[0], growth=_TEMPLATE_TOKENS)
    log.evaluated, log.held_tokens, log.is_counted = (0, 0), int(match[1]), False
    log.run.forget("had-the-prompt", "nothing-to-reuse")


@PATTERNS.on(r"Processing Prompt (?:\[\w+\] )?\(\d+ / (\d{1,9}) tokens")
def _koboldcpp_processes(log: LogState, match: Match) -> None:
    log.evaluated = (int(match[1]), 0)


@PATTERNS.on(
    r"CtxLimit:\s*(?P<held>\d{1,9})/\d+, .*?(?:Processed:(?P<new>\d{1,9}) .*)?"
    r"(?:Amt|Generated):\s*(?P<answer>\d{1,9})/"
)
def _koboldcpp_answers(log: LogState, match: Match) -> None:
    tokens = int(match["held"]) - int(match["answer"])
    if new := int(match["new"] or log.evaluated[0]):
        _count_prompt(log, tokens, tokens - new)
    log.evaluated = (0, 0)
