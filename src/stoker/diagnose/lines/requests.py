"""Lines about requests: their speed, and how much of each prompt came from the cache."""

import re
from dataclasses import replace

from stoker.diagnose.lines.devices import add_backends
from stoker.diagnose.lines.log import Log, Match, Rows
from stoker.diagnose.quantities import DURATION, NUMBER, seconds

ROWS = Rows()

# Below this many tokens, starting again costs too little to matter.
_LONG_PROMPT = 512
_TEMPLATE_TOKENS = 32
_SLOT = re.compile(r"\bid\s+\d+\s")


@ROWS.reads(rf"\bload time = ({NUMBER}) ms")
def _load_time(log: Log, match: Match) -> None:
    if not log.run.says("started", "timed"):
        log.run.load_seconds = log.seen(float(match[1]) / 1000)


@ROWS.reads(rf"(prompt )?\beval time = ({NUMBER}) ms(?:.*, ({NUMBER}) tokens per second)?")
def _evaluation_time(log: Log, match: Match) -> None:
    run, load = log.run, log.run.load_seconds
    # Some builds count the first prompt as part of the load.
    if match[1] and load and "load time" in load.evidence.text and not run.says("timed"):
        run.load_seconds = replace(load, value=max(load.value - float(match[2]) / 1000, 0))
    if not run.says("timed"):
        log.note("timed")
    if match[3]:
        _rate(log, float(match[3]), is_prompt=bool(match[1]))


@ROWS.reads(rf"(prompt )?\beval rate: ({NUMBER}) tokens/s")
def _evaluation_rate(log: Log, match: Match) -> None:
    _rate(log, float(match[2]), is_prompt=bool(match[1]))


def _rate(log: Log, rate: float, *, is_prompt: bool) -> None:
    if is_prompt:
        log.run.prompt_rate = log.seen(rate)
    else:
        log.run.generation_rate = log.seen(rate)
    if not log.run.says("ready"):
        log.note("ready")


@ROWS.reads(*(rf"\| {test}\s*\d+(?: @ d\d+)? \| ({NUMBER}) \S" for test in ("pp", "tg")))
def _benchmark_row(log: Log, match: Match) -> None:
    _rate(log, float(match[1]), is_prompt="pp" in match[0])
    cells = [cell.strip() for cell in log.text.split("|")]
    if len(cells) > 5:
        log.run.model = log.seen(cells[1][:100])
        add_backends(log, *cells[4].split(","))


@ROWS.reads(
    rf"\[GIN\][^|]*\| (\d+) \| ({DURATION}) \|[^|]*\| POST"
    r'(?! "/api/(?:show|pull|push|create|blobs))'
)
def _request(log: Log, match: Match) -> None:
    run = log.run
    if match[1] == "200":
        log.postpone(_answered, match)
        return
    if match[1] == "500":
        log.note("failure")
    if run.says("load-abandoned", "slow-load") and not run.load_seconds:
        run.load_seconds = log.seen(seconds(match[2]))


def _answered(log: Log, match: Match) -> None:
    log.run.request_seconds = log.seen(seconds(match[2]))


@ROWS.reads(r"loading cache slot\W.*cache=(\d{1,9}) prompt=(\d{1,9}) used=(\d{1,9})")
def _cache_slot(log: Log, match: Match) -> None:
    cached, prompt, used = map(int, match.groups())
    if _continues(cached, prompt) and used <= _TEMPLATE_TOKENS:
        log.note("prompt-cache-miss")


def _continues(earlier: int, prompt: int) -> bool:
    """Whether the sizes are those of two turns of one conversation."""
    return earlier >= _LONG_PROMPT and 0.9 * earlier <= prompt <= 1.5 * earlier


@ROWS.reads(r"new prompt, n_ctx_slot.*(?:n_prompt_tokens|task\.n_tokens) = (\d{1,9})")
def _new_prompt(log: Log, match: Match) -> None:
    log.run.forget("grown-prompt", "nothing-to-reuse")
    if _continues(log.prompt_tokens, int(match[1])):
        log.note("grown-prompt")
    log.prompt_tokens = int(match[1])


@ROWS.reads(r"n_past = (\d{1,9}), (?:slot\.prompt\.|cache_)tokens\.size\(\) = (\d{1,9})")
def _common_start(log: Log, match: Match) -> None:
    common, cached = int(match[1]), int(match[2])
    is_another_conversation = cached < _LONG_PROMPT or 0 < log.prompt_tokens < cached / 2
    if common <= _TEMPLATE_TOKENS and is_another_conversation:
        log.note("nothing-to-reuse")


@ROWS.reads(
    r"forcing full prompt re-",
    r"failed to truncate tokens with position .* clearing the",
    r"re-evaluating full prompt",
)
def _forced_miss(log: Log, match: Match) -> None:
    if not log.run.says("nothing-to-reuse"):
        log.note("prompt-cache-miss")


@ROWS.reads(
    r"erased invalidated context checkpoint \(pos_min = \d{4}",
    r"selected slot by (?:LCP|lcs) similarity.*(?:sim_best|similarity) = (?:0\.[6-9]|1\.0)",
)
def _had_the_prompt(log: Log, match: Match) -> None:
    log.note("had-the-prompt")


@ROWS.reads(r"memory_seq_rm \[(\d{1,9}), end", r"kv cache rm\W+(\d{1,9}), end")
def _resumes_at(log: Log, match: Match) -> None:
    run = log.run
    if match[1] == "0" and run.says("had-the-prompt") and not run.says("nothing-to-reuse"):
        run.note("prompt-cache-miss", run.quotes("had-the-prompt")[0])
        log.note("prompt-cache-miss")
    elif int(match[1]) <= _TEMPLATE_TOKENS and run.says("grown-prompt"):
        log.note("prompt-restarted")
    run.forget("had-the-prompt", "grown-prompt")


@ROWS.reads(r"(prompt )?\beval time = [\d.]+ ms / (\d{1,9}) tokens")
def _evaluated(log: Log, match: Match) -> None:
    log.evaluated = (int(match[2]), 0) if match[1] else (log.evaluated[0], int(match[2]))


@ROWS.reads(r"stop processing: n_\w+ = (\d{1,9})")
def _request_ends(log: Log, match: Match) -> None:
    """At its usual level, a recent server shows a miss only by how many tokens it evaluated."""
    run, slot = log.run, _SLOT.search(log.text)
    if slot and log.evaluated[0] >= _LONG_PROMPT and sum(log.evaluated) >= int(match[1]):
        for quote in run.quotes("had-the-prompt")[-1:]:
            if slot[0] in quote.text:
                run.note("prompt-cache-miss", quote)
                log.note("prompt-cache-miss")
    log.evaluated = 0, 0
    run.forget("had-the-prompt", "nothing-to-reuse")
