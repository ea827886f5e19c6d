"""Patterns for requests: their speed, and how much of each prompt came from the KV cache."""

import re
from dataclasses import replace

from stoker.doctor.patterns.devices import add_backends
from stoker.doctor.patterns.matching import LogState, Patterns
from stoker.doctor.patterns.values import DURATION, NUMBER, seconds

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
def _load_time(log: LogState, milliseconds: str) -> None:
    if not log.run.says("started", "timed"):
        log.run.load_seconds = log.fact(float(milliseconds) / 1000)


@PATTERNS.on(rf"(prompt )?\beval time = ({NUMBER}) ms(?:.*, ({NUMBER}) tokens per second)?")
def _evaluation_time(log: LogState, of_prompt: str, milliseconds: str, rate: str) -> None:
    run, load = log.run, log.run.load_seconds
    # Some builds count the first prompt as part of the load.
    if of_prompt and load and "load time" in load.evidence.text and not run.says("timed"):
        run.load_seconds = replace(load, value=max(load.value - float(milliseconds) / 1000, 0))
    if not run.says("timed"):
        log.note("timed")
    if rate:
        _rate(log, of_prompt, rate)


@PATTERNS.on(rf"(prompt )?\beval rate: ({NUMBER}) tokens/s")
def _rate(log: LogState, of_prompt: str | bool, rate: str) -> None:
    if of_prompt:
        log.run.prompt_rate = log.fact(float(rate))
    else:
        log.run.generation_rate = log.fact(float(rate))
    if not log.run.says("ready"):
        log.note("ready")


@PATTERNS.on(*(rf"\| {test}\s*\d+(?: @ d\d+)? \| ({NUMBER}) \S" for test in ("pp", "tg")))
def _benchmark_row(log: LogState, rate: str) -> None:
    _rate(log, "pp" in log.match[0], rate)
    cells = [cell.strip() for cell in log.text.split("|")]
    if len(cells) > 5:
        log.run.model = log.fact(cells[1][:100])
        add_backends(log, *cells[4].split(","))


@PATTERNS.on(
    rf"\[GIN\][^|]*\| (\d+) \| ({DURATION}) \|[^|]*\| POST"
    r'(?! "/api/(?:show|pull|push|create|blobs))'
)
def _request(log: LogState, status: str, duration: str) -> None:
    if status == "200":
        log.answered = log.number, log.text, duration
        return
    if status == "500":
        log.note("failure")
    if log.run.says("load-abandoned", "slow-load") and not log.run.load_seconds:
        log.run.load_seconds = log.fact(seconds(duration))


@PATTERNS.on(r"loading cache slot\W.*cache=(\d{1,9}) prompt=(\d{1,9}) used=(\d{1,9})")
def _cache_slot(log: LogState, *sizes: str) -> None:
    cached, prompt, used = map(int, sizes)
    is_next_turn = cached >= _LONG_PROMPT and 0.9 * cached <= prompt <= _MOST_GROWTH * cached
    if is_next_turn and used <= _TEMPLATE_TOKENS:
        log.note("prompt-cache-miss")
    _count_prompt(log, prompt, used, growth=_TEMPLATE_TOKENS)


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
def _new_prompt(log: LogState, tokens: str) -> None:
    log.run.forget("nothing-to-reuse")
    log.new_tokens, log.reused = int(tokens), None


@PATTERNS.on(
    r"in cache: (\d{1,9}) tokens \| to process: (\d{1,9}) tokens",
    r"(\d{1,9}) prefix-match hit, remaining (\d{1,9}) prompt tokens",
)
def _reused_and_new(log: LogState, reused: str, new: str) -> None:
    log.new_tokens, log.reused = int(reused) + int(new), None
    _reuses(log, int(reused))


@PATTERNS.on(r"Cache reuse summary: (\d{1,9})/(\d{1,9}) of prompt")
def _reuse_summary(log: LogState, reused: str, tokens: str) -> None:
    _count_prompt(log, int(tokens), int(reused))


def _reuses(log: LogState, tokens: int) -> None:
    """Each batch of a prompt has such a line, and the first one counts."""
    if log.reused is None:
        log.reused = tokens
        if log.new_tokens:
            _count_prompt(log, log.new_tokens, tokens)


@PATTERNS.on(r"n_past = (\d{1,9}), (?:slot\.prompt\.|cache_)tokens\.size\(\) = (\d{1,9})")
def _common_start(log: LogState, *sizes: str) -> None:
    common, cached = map(int, sizes)
    is_another_conversation = cached < _LONG_PROMPT or 0 < log.new_tokens < cached / 2
    if common <= _TEMPLATE_TOKENS and is_another_conversation:
        log.note("nothing-to-reuse")


@PATTERNS.on(r"checking checkpoint with .* against 0\b")
def _shares_less_than_window(log: LogState) -> None:
    if 0 < log.new_tokens < _LONG_PROMPT:
        log.note("nothing-to-reuse")


@PATTERNS.on(
    r"forcing full prompt re-",
    r"failed to truncate tokens with position .* clearing the",
    r"re-evaluating full prompt",
)
def _forced_miss(log: LogState) -> None:
    if not log.run.says("nothing-to-reuse"):
        log.note("prompt-cache-miss")


PATTERNS.message("had-the-prompt", r"erased invalidated context checkpoint \(pos_min = \d{4}")


@PATTERNS.on(
    r"selected slot by (?:LCP|lcs) similarity.*(?:sim_best|similarity) = (?:0\.[6-9]|1\.0)"
)
def _similar_slot(log: LogState) -> None:
    log.run.forget("had-the-prompt")
    log.note("had-the-prompt", slot=_slot(log))


def _slot(log: LogState) -> str:
    return slot[1] if (slot := _SLOT.search(log.text)) else ""


# In this wording, progress counts the tokens from the cache too.
@PATTERNS.on(r"prompt processing, n_tokens = \d+, progress = 0\.[0-2]")
def _missed_in_slot(log: LogState) -> None:
    had = log.run.messages.get("had-the-prompt")
    if had and had.values.get("slot") == _slot(log):
        log.run.note("prompt-cache-miss", had.quotes[0])
        log.note("prompt-cache-miss")


@PATTERNS.on(
    r"memory_seq_rm \[(\d{1,9}), end",
    r"kv cache rm\W+(\d{1,9}), end",
    r"kv cache rm \[p0, end.*\bp0\W{1,2}(\d{1,9})",
)
def _resumes_at(log: LogState, position: str) -> None:
    run = log.run
    if position == "0" and run.says("had-the-prompt") and not run.says("nothing-to-reuse"):
        run.note("prompt-cache-miss", run.quotes("had-the-prompt")[0])
        log.note("prompt-cache-miss")
    _reuses(log, int(position))
    run.forget("had-the-prompt")


@PATTERNS.on(r"(prompt )?\beval time = [\d.]+ ms / (\d{1,9}) tokens")
def _evaluated(log: LogState, of_prompt: str, tokens: str) -> None:
    log.evaluated = (int(tokens), 0) if of_prompt else (log.evaluated[0], int(tokens))
    if of_prompt:
        if log.reused is not None and not log.new_tokens:  # In 2024, no line gave a prompt's size.
            _count_prompt(log, log.reused + int(tokens), log.reused)
        log.new_tokens, log.reused = 0, None


@PATTERNS.on(r"\btruncated\s*=\s*(?:1|true)\b")
def _truncated(log: LogState) -> None:
    """The server also says this of an answer that ran on to the end of the context."""
    held, answer = _HELD.search(log.text), log.evaluated[1]
    if not (held and _RUNAWAY * int(held[1]) < answer <= int(held[1])):
        log.note_match("prompt-truncated")


@PATTERNS.on(_HELD.pattern)
def _request_ends(log: LogState, held: str) -> None:
    """At its usual level, a recent server shows a miss only by how many tokens it evaluated."""
    if log.evaluated[0] >= _LONG_PROMPT and sum(log.evaluated) >= int(held):
        _missed_in_slot(log)
    if log.evaluated[1] and not log.is_counted:
        tokens = int(held) + 1 - log.evaluated[1]
        _count_prompt(log, tokens, tokens - log.evaluated[0], growth=_TEMPLATE_TOKENS)
    log.evaluated, log.held_tokens, log.is_counted = (0, 0), int(held), False
    log.run.forget("had-the-prompt", "nothing-to-reuse")


@PATTERNS.on(r"Processing Prompt (?:\[\w+\] )?\(\d+ / (\d{1,9}) tokens")
def _koboldcpp_processes(log: LogState, tokens: str) -> None:
    log.evaluated = (int(tokens), 0)


@PATTERNS.on(
    r"CtxLimit:\s*(?P<held>\d{1,9})/\d+, .*?(?:Processed:(?P<new>\d{1,9}) .*)?"
    r"(?:Amt|Generated):\s*(?P<answer>\d{1,9})/"
)
def _koboldcpp_answers(log: LogState, held: str, new: str, answer: str) -> None:
    tokens = int(held) - int(answer)
    if evaluated := int(new or log.evaluated[0]):
        _count_prompt(log, tokens, tokens - evaluated)
    log.evaluated = (0, 0)
