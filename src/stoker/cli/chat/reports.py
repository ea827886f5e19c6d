"""What standard error says about a reply: what was cut or ignored, and how long it took."""

from collections.abc import Mapping
from dataclasses import dataclass

from stoker.cli.terminal import show_note, show_status
from stoker.client.inference import Summary
from stoker.notes import Note

_SECOND = 10**9


@dataclass(frozen=True)
class Remedies:
    """The next step differs between the command line and the chat."""

    more_room: str
    longer_reply: str


COMMAND_LINE = Remedies("Send less, or give a larger --ctx-size.", "Raise --max-tokens.")
TERMINAL_CHAT = Remedies(
    "Make room with `/set parameter num_ctx N`, or start afresh with /clear.",
    "Raise it with `/set parameter num_predict N`.",
)
EMBEDDING = Remedies("Without --truncate it is read whole.", "")


class HeaderReports:
    """The server repeats a cut with every later turn; the user hears of each once."""

    def __init__(self) -> None:
        self._cut = ""
        self._ignored: set[str] = set()

    def show(self, headers: Mapping[str, str], remedies: Remedies) -> None:
        before, self._cut = self._cut, headers.get("X-Stoker-Truncated", "")
        if self._cut not in ("", before):
            text = (
                f"The input was truncated to fit the context: the model does not see {self._cut} "
                f"of its tokens. {remedies.more_room}"
            )
            show_note(Note("input-cut", text, "warning"))
        names = {name.strip() for name in headers.get("X-Stoker-Ignored", "").split(",")}
        if new := names - self._ignored - {""}:
            self._ignored |= new
            text = f"The server ignored {', '.join(sorted(new))}. Its log says why."
            show_note(Note("ignored", text, "warning"))


def show_cut_reply(summary: Summary, limit: object, remedies: Remedies) -> None:
    """`limit` is the `num_predict` in force."""
    if summary.done_reason != "length":
        return
    if isinstance(limit, int) and 0 <= limit <= summary.eval_count:
        text = f"The reply was cut at the limit of {limit} tokens. {remedies.longer_reply}"
    else:
        text = (
            f"The reply was cut after {summary.eval_count} tokens: the context is full, or the "
            f"server limits replies. {remedies.more_room}"
        )
    show_note(Note("reply-cut", text, "warning"))


def show_speeds(summary: Summary, loading: float) -> None:
    """Ollama's rows. `loading` is the seconds that an earlier request waited for the model."""
    waited, cached = round(loading * _SECOND), summary.prompt_eval_cached_count
    computed = 0 if cached is None else summary.prompt_eval_count - cached
    rows = {
        "total duration": _duration(summary.total_duration + waited),
        "load duration": _duration(summary.load_duration + waited),
        "prompt eval count": _tokens(summary.prompt_eval_count),
        "prompt eval cached": _tokens(cached or 0),
        "prompt eval duration": _duration(summary.prompt_eval_duration),
        "prompt eval rate": _rate(computed, summary.prompt_eval_duration),
        "eval count": _tokens(summary.eval_count),
        "eval duration": _duration(summary.eval_duration),
        "eval rate": _rate(summary.eval_count, summary.eval_duration),
    }
    for name, value in rows.items():
        if value:
            show_status(f"{name + ':':22}{value}")


def _tokens(count: int) -> str:
    return f"{count} token(s)" if count else ""


def _rate(tokens: int, nanoseconds: int) -> str:
    return f"{tokens * _SECOND / nanoseconds:.2f} tokens/s" if tokens and nanoseconds else ""


def _duration(nanoseconds: int) -> str:
    """As Go writes it, which is what scripts parse: `52.1ms`, `1m3.5s`."""
    for unit, size in (("ns", 1), ("µs", 10**3), ("ms", 10**6)):
        if nanoseconds < size * 1000:
            return f"{nanoseconds / size:.9g}{unit}" if nanoseconds else ""
    minutes, rest = divmod(nanoseconds, 60 * _SECOND)
    seconds = f"{rest / _SECOND:.9f}".rstrip("0").rstrip(".") + "s"
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60}m{seconds}"
    return f"{minutes}m{seconds}" if minutes else seconds
