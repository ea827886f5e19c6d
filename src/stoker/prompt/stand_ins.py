"""Go templates for the renderers whose format llama.cpp publishes no template of."""

# ruff: noqa: RUF001 - DeepSeek's tokens are spelled with full-width bars.

_EACH = "{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
_HAS_NO_SYSTEM = '{{ if ne (index .Messages 0).Role "system" }}'
_BEGUN_THOUGHT = "{{ if and $last .Thinking }}<think>{{ .Thinking }}</think>{{ end }}"
_NO_FUNCTIONS = "You do not currently have access to any functions. <functions></functions>"
_OLMO = "You are Olmo, a helpful AI assistant built by Ai2."


def _olmo(default_system: str, thinks: bool) -> str:
    """It has no tools: Olmo writes its calls in Python, which stoker does not parse."""
    notice = f'{{{{ if and (eq $i 0) (eq .Role "system") }}}} {_NO_FUNCTIONS}{{{{ end }}}}'
    opening = "<think>{{ if and $.IsThinkSet (not $.Think) }}</think>{{ end }}"
    return (
        f"{_HAS_NO_SYSTEM}<|im_start|>system\n{default_system}<|im_end|>\n{{{{ end }}}}{_EACH}"
        '<|im_start|>{{ if eq .Role "tool" }}environment{{ else }}{{ .Role }}{{ end }}\n'
        + (_BEGUN_THOUGHT + "{{ .Content }}" + notice if thinks else "{{ .Content }}")
        + '{{ if not $last }}<|im_end|>\n{{ else if ne .Role "assistant" }}<|im_end|>\n'
        + f"<|im_start|>assistant\n{opening if thinks else ''}{{{{ end }}}}{{{{ end }}}}"
    )


_COGITO = (
    "<｜begin▁of▁sentence｜>{{ if .Think }}Enable deep thinking subroutine.\n\n{{ end }}"
    "You are Cogito, an AI assistant created by Deep Cogito, which is an AI research lab based in "
    'San Francisco.{{ with index .Messages 0 }}{{ if eq .Role "system" }}\n\n{{ .Content }}'
    "{{ end }}{{ end }}{{ if .Tools }}\nYou have the following functions available:\n"
    "{{ range .Tools }}```json\n{{ . }}\n```\n{{ end }}{{ end }}"
    '{{ $before := "" }}' + _EACH + '{{ if eq .Role "tool" }}'
    '{{ if eq $before "tool" }}\n{{ else }}<｜tool▁outputs▁begin｜>{{ end }}'
    "<｜tool▁output▁begin｜>{{ .Content }}<｜tool▁output▁end｜>"
    "{{ if $last }}<｜tool▁outputs▁end｜>{{ end }}"
    '{{ else }}{{ if eq $before "tool" }}<｜tool▁outputs▁end｜>{{ end }}'
    '{{ if eq .Role "assistant" }}{{ if ne $before "tool" }}<｜Assistant｜>{{ end }}'
    + _BEGUN_THOUGHT
    + "{{ .Content }}{{ if .ToolCalls }}<｜tool▁calls▁begin｜>{{ range $n, $call := .ToolCalls }}"
    "{{ if $n }}\n{{ end }}<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ .Function.Name }}\n"
    "```json\n{{ .Function.Arguments }}\n```<｜tool▁call▁end｜>{{ end }}"
    "<｜tool▁calls▁end｜>{{ end }}{{ if not $last }}<｜end▁of▁sentence｜>{{ end }}"
    '{{ else if or $i (eq .Role "user") }}<｜User｜>{{ .Content }}{{ end }}{{ end }}'
    '{{ if and $last (ne .Role "assistant") }}<｜Assistant｜>{{ if $.Think }}<think>\n{{ end }}'
    "{{ end }}{{ $before = .Role }}{{ end }}"
)

STAND_INS = {
    "cogito": _COGITO,
    "olmo3": _olmo(f"You are a helpful function-calling AI assistant. {_NO_FUNCTIONS}", False),
    "olmo3.1": _olmo(f"{_OLMO} {_NO_FUNCTIONS}", thinks=False),
    "olmo3-think": _olmo(_OLMO, thinks=True),
    "olmo3-32b-think": _olmo("You are a helpful AI assistant.", thinks=True),
}
