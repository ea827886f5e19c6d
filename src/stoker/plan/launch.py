"""The one way from the user's options to an engine's command line."""

from collections.abc import Sequence

from stoker.errors import InputError
from stoker.facts.engine import Engine
from stoker.facts.launch import Option, Plan
from stoker.facts.model import Model, ModelFacts
from stoker.facts.reports import Note
from stoker.plan.arguments import last, whole_number
from stoker.plan.check import check
from stoker.plan.flags import read_flags

_EMBEDDING = ("--embedding", "--embeddings")
_RERANKING = ("--rerank", "--reranking")
_CONTEXT = ("-c", "--ctx-size")
_BATCHES = (("-b", "--batch-size"), ("-ub", "--ubatch-size"))
_LARGEST_AUTOMATIC_CONTEXT = 32768
_LARGEST_AUTOMATIC_EMBEDDING = 8192
_LAST_TOKEN_POOLING = 3


def plan_launch(
    model: Model, facts: ModelFacts, given: Sequence[Option], engine: Engine, cores: int
) -> Plan:
    flags = read_flags(engine.help)
    options = [Option("-m", (str(model.weights[0]),), "stoker", "the model's weights")]
    if model.projector:
        options.append(Option("--mmproj", (str(model.projector),), "stoker", "its projector"))
    options += check(given, flags, engine.name)
    if "--alias" in flags:
        options.append(Option("--alias", (model.name,), "stoker", "its name in /props"))
    if last(options, "--rpc") and "RPC" not in engine.backends:
        raise InputError(
            f"The engine {engine.name!r} cannot use --rpc. `stoker engine build` makes one that can."
        )
    notes: list[Note] = []

    if facts.kind != "generation" and not last(options, *_EMBEDDING, *_RERANKING):
        switch = "--reranking" if facts.kind == "rerank" else "--embedding"
        options.append(Option(switch, (), "auto", f"this is a model for {facts.kind}"))
    embeds = last(options, *_EMBEDDING, *_RERANKING) is not None
    if not last(options, *_CONTEXT) and facts.context_length:
        ceiling = _LARGEST_AUTOMATIC_EMBEDDING if embeds else _LARGEST_AUTOMATIC_CONTEXT
        context = min(facts.context_length, ceiling)
        options.append(Option("-c", (str(context),), "auto", f"as trained, up to {ceiling}"))
    if embeds:
        options, notes = _fit_whole_inputs(options, facts)
    if not last(options, "-t", "--threads"):
        options.append(Option("-t", (str(cores),), "auto", "the physical cores that are usable"))
    return Plan(tuple(options), notes=tuple(notes))


def _fit_whole_inputs(options: list[Option], facts: ModelFacts) -> tuple[list[Option], list[Note]]:
    """Unless it pools by the last token, the engine embeds only what fits one micro-batch."""
    if facts.hparams.get("attention.causal", True) and not last(options, "-np", "--parallel"):
        options = [*options, Option("-np", ("1",), "auto", "so inputs do not compete for context")]
    if facts.hparams.get("pooling_type") == _LAST_TOKEN_POOLING and not last(options, "--pooling"):
        return options, []
    asked = whole_number(option) if (option := last(options, *_CONTEXT)) else 0
    longest = min(filter(None, (asked, facts.context_length)), default=0)
    notes = []
    for names in _BATCHES:
        given = last(options, *names)
        if not longest or (given and whole_number(given) >= longest):
            continue
        reason = "an input must fit one batch"
        options = [o for o in options if o.flag not in names]
        options.append(Option(names[0], (str(longest),), "auto", reason))
        if given:
            text = f"{given.flag} was raised from {given.values[0]} to {longest}: {reason}."
            notes.append(Note("batch-raised", text))
    return options, notes
