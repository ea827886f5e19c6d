"""Whether the model thinks, for how long, and whether past thinking stays in the prompt."""

from stoker.facts.launch import Option
from stoker.plan.preset.inputs import Decisions, Inputs, warning

NO_REASONING = ("off", "none", "false", "0", "no", "disable", "disabled")
_PRESERVE_FLAGS = {"on": "--reasoning-preserve", "off": "--no-reasoning-preserve"}


def reasoning(inputs: Inputs) -> Decisions:
    if not inputs.key("REASONING"):
        return
    if inputs.keyword("REASONING") not in NO_REASONING:
        yield inputs.option("--reasoning", "REASONING")
        yield inputs.option("--reasoning-budget", "REASONING_BUDGET")
    elif inputs.engine_has("--reasoning "):
        yield inputs.option("--reasoning", "REASONING", "off")
    else:
        yield inputs.unsupported("REASONING", "--reasoning")


def preserved_reasoning(inputs: Inputs) -> Decisions:
    choice = inputs.keyword("REASONING_PRESERVE")
    if not choice:
        return
    if choice not in _PRESERVE_FLAGS:
        yield inputs.bad_value("REASONING_PRESERVE", "on or off")
    elif not inputs.engine_has("--no-reasoning-preserve"):
        yield inputs.unsupported("REASONING_PRESERVE", "--reasoning-preserve")
    elif rival := _rival(inputs):
        text = f"REASONING_PRESERVE is ignored: {rival} already decides it."
        yield warning("reasoning-preserve-overridden", text)
    else:
        yield Option(_PRESERVE_FLAGS[choice], (), "preset", f"REASONING_PRESERVE={choice}")


def _rival(inputs: Inputs) -> str:
    if flag := inputs.extra.last(*_PRESERVE_FLAGS.values()):
        return flag
    if inputs.variable("REASONING_PRESERVE"):
        return "LLAMA_ARG_REASONING_PRESERVE"
    flag = "--chat-template-kwargs"
    arguments = (*inputs.extra.values(flag), inputs.variable("CHAT_TEMPLATE_KWARGS"))
    return flag if any("preserve_reasoning" in text for text in arguments) else ""
