"""Lines about how much of each prompt came from the cache."""

import re

from stoker.doctor.patterns.log import Log, Match, Rows

ROWS = Rows()

# Below this many tokens, starting again costs too little to matter.
_LONG_PROMPT = 512
_TEMPLATE_TOKENS = 32
_MOST_GROWTH = 1.5
_LITTLE_REUSE = 0.05
_AGENT_PROMPT = 8192
_AGENT_GROWTH = 1.1
# A prompt that is cut keeps about half the context, so no answer to it takes this share.
_RUNAWAY = 0.75
_HELD = re.compile(r"stop processing: n_\w+ = (\d{1,9})")
_SLOT = re.compile(r"\bid\s+(\d+)\s")


@ROWS.reads(r"loading cache slot\W.*cache=(\d{1,9}) prompt=(\d{1,9}) used=(\d{1,9})")
def _cache_slot(log: Log, match: Match) -> None:
    cached, prompt, used = map(int, match.groups())
    if _continues(cached, prompt) and used <= _TEMPLATE_TOKENS:
        log.note("prompt-cache-miss")
    _count_prompt(log, prompt, used, growth=_TEMPLATE_TOKENS)


def _continues(earlier: int, prompt: int) -> bool:
    """Whether the sizes are those of two turns of one conversation."""
    return earlier >= _LONG_PROMPT and 0.9 * earlier <= prompt <= _MOST_GROWTH * earlier


def _count_prompt(log: Log, tokens: int, reused: int, growth: int = 0) -> None:
    """Where no line says how much two prompts share, their sizes must show a conversation."""
    log.is_counted = True
    earlier, log.prompt_tokens = log.prompt_tokens, tokens
    held, log.held_tokens = log.held_tokens, 0
    is_lost = reused <= max(_TEMPLATE_TOKENS, _LITTLE_REUSE * tokens)
    if is_lost and _AGENT_PROMPT <= held < tokens <= _AGENT_GROWTH * held:
        log.note("long-turn-restarted")
    if earlier >= _LONG_PROMPT and tokens >= _LONG_PROMPT:
        is_restart = is_lost and earlier + growth <= tokens <= _MOST_GROWTH * earlier
        log.note("prompt-restarted" if is_restart else "other-long-prompt")


@ROWS.reads(r"new prompt, n_ctx_slot.*(?:n_prompt_tokens|task\.n_tokens) = (\d{1,9})")
def _new_prompt(log: Log, match: Match) -> None:
    log.run.forget("nothing-to-reuse")
    log.new_tokens, log.reused = int(match[1]), None


@ROWS.reads(
    r"in cache: (\d{1,9}) tokens \| to process: (\d{1,9}) tokens",
    r"(\d{1,9}) prefix-match hit, remaining (\d{1,9}) prompt tokens",
)
def _reused_and_new(log: Log, match: Match) -> None:
    log.new_tokens = int(match[1]) + int(match[2])
    log.reused = None
    _reuses(log, int(match[1]))


@ROWS.reads(r"Cache reuse summary: (\d{1,9})/(\d{1,9}) of prompt")
def _reuse_summary(log: Log, match: Match) -> None:
    _count_prompt(log, int(match[2]), int(match[1]))


def _reuses(log: Log, tokens: int) -> None:
    """Each batch of a prompt has such a line, and the first one counts."""
    if log.reused is None:
        log.reused = tokens
        if log.new_tokens:
            _count_prompt(log, log.new_tokens, tokens)


@ROWS.reads(r"n_past = (\d{1,9}), (?:slot\.prompt\.|cache_)tokens\.size\(\) = (\d{1,9})")
def _common_start(log: Log, match: Match) -> None:
    common, cached = int(match[1]), int(match[2])
    is_another_conversation = cached < _LONG_PROMPT or 0 < log.new_tokens < cached / 2
    if common <= _TEMPLATE_TOKENS and is_another_conversation:
        log.note("nothing-to-reuse")


@ROWS.reads(r"checking checkpoint with .* against 0\b")
def _shares_less_than_window(log: Log, match: Match) -> None:
    if 0 < log.new_tokens < _LONG_PROMPT:
        log.note("nothing-to-reuse")


@ROWS.reads(
    r"forcing full prompt re-",
    r"failed to truncate tokens with position .* clearing the",
    r"re-evaluating full prompt",
)
def _forced_miss(log: Log, match: Match) -> None:
    if not log.run.says("nothing-to-reuse"):
        log.note("prompt-cache-miss")


@ROWS.reads(r"erased invalidated context checkpoint \(pos_min = \d{4}")
def _had_the_prompt(log: Log, match: Match) -> None:
    log.note("had-the-prompt")


@ROWS.reads(r"selected slot by (?:LCP|lcs) similarity.*(?:sim_best|similarity) = (?:0\.[6-9]|1\.0)")
def _similar_slot(log: Log, match: Match) -> None:
    log.run.forget("had-the-prompt")
    log.note("had-the-prompt", slot=_slot(log))


def _slot(log: Log) -> str:
    return slot[1] if (slot := _SLOT.search(log.text)) else ""


def _missed_in_slot(log: Log) -> None:
    had = log.run.messages.get("had-the-prompt")
    if had and had.values.get("slot") == _slot(log):
        log.run.note("prompt-cache-miss", had.quotes[0])
        log.note("prompt-cache-miss")


@ROWS.reads(r"prompt processing, n_tokens = \d+, progress = 0\.[0-2]")
def _early_progress(log: Log, match: Match) -> None:
    """In this wording, progress counts the tokens from the cache too."""
    _missed_in_slot(log)


@ROWS.reads(
    r"memory_seq_rm \[(\d{1,9}), end",
    r"kv cache rm\W+(\d{1,9}), end",
    r"kv cache rm \[p0, end.*\bp0\W{1,2}(\d{1,9})",
)
def _resumes_at(log: Log, match: Match) -> None:
    run = log.run
    if match[1] == "0" and run.says("had-the-prompt") and not run.says("nothing-to-reuse"):
        run.note("prompt-cache-miss", run.quotes("had-the-prompt")[0])
        log.note("prompt-cache-miss")
    _reuses(log, int(match[1]))
    run.forget("had-the-prompt")


@ROWS.reads(r"(prompt )?\beval time = [\d.]+ ms / (\d{1,9}) tokens")
def _evaluated(log: Log, match: Match) -> None:
    tokens = int(match[2])
    log.evaluated = (tokens, 0) if match[1] else (log.evaluated[0], tokens)
    if match[1]:
        if log.reused is not None and not log.new_tokens:  # In 2024, no line gave a prompt's size.
            _count_prompt(log, log.reused + tokens, log.reused)
        log.new_tokens, log.reused = 0, None


@ROWS.reads(r"\btruncated\s*=\s*(?:1|true)\b")
def _truncated(log: Log, match: Match) -> None:
    """The server also says this of an answer that ran on to the end of the context."""
    held, answer = _HELD.search(log.text), log.evaluated[1]
    if not (held and _RUNAWAY * int(held[1]) < answer <= int(held[1])):
        log.note("prompt-truncated", match)


@ROWS.reads(r"stop processing: n_\w+ = (\d{1,9})")
def _request_ends(log: Log, match: Match) -> None:
    """At its usual level, a recent server shows a miss only by how many tokens it evaluated."""
    if log.evaluated[0] >= _LONG_PROMPT and sum(log.evaluated) >= int(match[1]):
        _missed_in_slot(log)
    if log.evaluated[1] and not log.is_counted:
        tokens = int(match[1]) + 1 - log.evaluated[1]
        _count_prompt(log, tokens, tokens - log.evaluated[0], growth=_TEMPLATE_TOKENS)
    log.evaluated, log.held_tokens, log.is_counted = (0, 0), int(match[1]), False
    log.run.forget("had-the-prompt", "nothing-to-reuse")


@ROWS.reads(r"Processing Prompt (?:\[\w+\] )?\(\d+ / (\d{1,9}) tokens")
def _koboldcpp_processes(log: Log, match: Match) -> None:
    log.evaluated = (int(match[1]), 0)


@ROWS.reads(
    r"CtxLimit:\s*(?P<held>\d{1,9})/\d+, .*?(?:Processed:(?P<new>\d{1,9}) .*)?"
    r"(?:Amt|Generated):\s*(?P<answer>\d{1,9})/"
)
def _koboldcpp_answers(log: Log, match: Match) -> None:
    tokens = int(match["held"]) - int(match["answer"])
    if new := int(match["new"] or log.evaluated[0]):
        _count_prompt(log, tokens, tokens - new)
    log.evaluated = (0, 0)
