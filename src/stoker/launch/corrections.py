"""Flags for what the engine would get wrong from a model's header alone."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from stoker.errors import EngineError
from stoker.gguf.header import Header, ModelFacts, Skipped, read_header, read_skipped
from stoker.launch.config import Choice, Source, unread_choice
from stoker.launch.flags import read_flags
from stoker.launch.plan import LaunchPlan
from stoker.models.compatibility import check_reranker
from stoker.models.model import Model

Correction = Choice[tuple[str, ...]]
_END_OF_TEXT, _START_HEADER, _END_OF_TURN = 128001, 128006, 128009
_TURN_MARKERS = ("<|start_header_id|>", "<|eot_id|>")
_YARN_DEFAULTS = {"fast": 32.0, "slow": 1.0}
# The engine does not read these architectures' YaRN betas from the file.
_IGNORES_BETAS = ("llama", "qwen2", "qwen3")


def corrected(plan: LaunchPlan, model: Model) -> LaunchPlan:
    """Adds those flags to a plan, and raises if this engine cannot serve the model rightly.

    The user's own flags win: of two overrides of one key, the engine keeps the first.
    """
    if plan.facts.kind == "rerank":
        check_reranker(model)
    needed = [option for option in _yarn_betas(plan.facts) if not plan.config.unread(option.flag)]
    splitting, ends = _llama3_tokenizer(model.weights[0], plan.facts)
    needed += splitting
    flags = read_flags(plan.engine.help)
    if lacking := next((option for option in needed if flags and option.flag not in flags), None):
        raise EngineError(
            f"{model.name} would answer wrongly without {lacking.flag} ({lacking.reason}), which "
            f"the engine {plan.engine.name!r} lacks. Run `stoker engine install`."
        )
    # A reply ends without these too, since the engine knows <|eot_id|> by its text.
    needed += [option for option in ends if option.flag in flags]
    return replace(plan, config=plan.config.add(*needed))


def _yarn_betas(facts: ModelFacts) -> Iterator[Correction]:
    if facts.architecture in _IGNORES_BETAS and facts.hparams.get("rope.scaling.type") == "yarn":
        for name, default in _YARN_DEFAULTS.items():
            beta = facts.hparams.get(f"rope.scaling.yarn_beta_{name}")
            if isinstance(beta, float) and beta != default:
                yield unread_choice(
                    f"--yarn-beta-{name}", f"{beta:g}", Source.STOKER, "the model's own"
                )


def _llama3_tokenizer(path: Path, facts: ModelFacts) -> tuple[list[Correction], list[Correction]]:
    """Returns the overrides of the pre-tokenizer and end tokens that early Llama 3 files need.

    Ollama's engine makes the same ones (`llama/compat`). Unlike it, this leaves the end tokens of
    an embedder, and of a fine-tune with another chat format.
    """
    if facts.architecture != "llama" or facts.vocabulary <= _END_OF_TURN:
        return [], []
    header, template = read_header(path), facts.chat_template or ""
    has_turns = any(marker in template for marker in _TURN_MARKERS)
    splitting, ends = [], []
    if header.text("tokenizer.ggml.pre") in ("", "default"):
        splitting.append(_override("pre", "str:llama-bpe"))
    ends_at_text = header.integer("tokenizer.ggml.eos_token_id", _END_OF_TEXT) == _END_OF_TEXT
    if ends_at_text and facts.kind == "generation" and (has_turns or not template):
        ends = [
            _override(key, f"int:{_END_OF_TURN}")
            for key in ("eos_token_id", "eot_token_id")
            if header.integer(f"tokenizer.ggml.{key}", _END_OF_TEXT) == _END_OF_TEXT
        ]
    is_needed = (splitting or ends) and _is_llama3(path, header, has_turns)
    return (splitting, ends) if is_needed else ([], [])


def _is_llama3(path: Path, header: Header, has_turns: bool) -> bool:
    skipped = header.metadata["tokenizer.ggml.tokens"]
    if not isinstance(skipped, Skipped) or not skipped.holds_strings:
        return False
    tokens = read_skipped(path, skipped)
    start, end = _TURN_MARKERS
    return tokens[_END_OF_TURN] == end and (has_turns or tokens[_START_HEADER] == start)


def _override(key: str, value: str) -> Correction:
    reason = "an early Llama 3 file has the wrong tokenizer settings"
    return unread_choice("--override-kv", f"tokenizer.ggml.{key}={value}", Source.STOKER, reason)
