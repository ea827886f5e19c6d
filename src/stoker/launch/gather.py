"""Plans a launch on this machine: reads the facts for the planner, and corrects what it gives.

The corrections are for what an engine would get wrong from a model's files alone.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from stoker import hardware
from stoker.engine.advisor import GPU_UNUSED
from stoker.engine.info import Engine, best_gpu, can_use
from stoker.engine.kernels import variables_for
from stoker.engine.programs import is_ollamas
from stoker.engine.registry import Engines
from stoker.errors import EngineError, InputError, NotFoundError, StokerError
from stoker.gguf.header import Header, ModelFacts, Skipped, read_header, read_skipped
from stoker.gguf.model import is_projector, model_facts
from stoker.launch import failures
from stoker.launch.config import Choice, ModelConfig, Source, unread_choice
from stoker.launch.flags import read_flags
from stoker.launch.placement import checked_workers
from stoker.launch.plan import LaunchFacts, LaunchPlan
from stoker.launch.planner import plan_launch
from stoker.launch.preset.inputs import DraftFile
from stoker.launch.survey import NOTHING_HELD, Workers, survey
from stoker.launch.template import with_template
from stoker.launch.tuning import Profile, Profiles
from stoker.models.compatibility import check_reranker, patch_needed
from stoker.models.in_place import open_file
from stoker.models.model import Model
from stoker.models.store import Store
from stoker.notes import Note
from stoker.settings import Settings

# Ollama's engine aborts when given a file of any other architecture as the projector.
_WITH_INNER_PROJECTOR = {
    *("gemma3", "gemma4", "qwen35", "qwen35moe", "qwen25vl", "qwen3vl", "qwen3vlmoe", "mistral3"),
    *("deepseekocr", "glmocr", "llama4", "nemotron_h_omni"),
}


GPU_LOST = Note(
    "cpu-fallback",
    "The engine no longer finds its GPU, so the model runs on the CPU. Check the driver, and "
    "CUDA_VISIBLE_DEVICES.",
    "warning",
)

Correction = Choice[tuple[str, ...]]
_END_OF_TEXT, _START_HEADER, _END_OF_TURN = 128001, 128006, 128009
_TURN_MARKERS = ("<|start_header_id|>", "<|eot_id|>")
_YARN_DEFAULTS = {"fast": 32.0, "slow": 1.0}
# The engine does not read these architectures' YaRN betas from the file.
_IGNORES_BETAS = ("llama", "qwen2", "qwen3")


def plan_as_tuned(
    model: Model,
    config: ModelConfig,
    engine: Engine,
    settings: Settings,
    *,
    held: Mapping[str, int] = NOTHING_HELD,
    shrink: bool = False,
    workers: Workers | None = None,
) -> LaunchPlan:
    """Calls `plan_model` with the tuned values, if any. A bad profile never stops a launch."""

    def plan(chosen: Engine, profile: Profile) -> LaunchPlan:
        tuned = config.add(*profile.choices)
        return plan_model(model, tuned, chosen, settings, held=held, shrink=shrink, workers=workers)

    profiles = Profiles(model, settings)
    if not profiles.exist():
        return plan(engine, Profile())
    needed, _ = engine_for(model, engine, settings)
    try:
        profile = profiles.load(needed)
    except (StokerError, OSError) as error:
        note = Note("profile-unreadable", f"The tuned settings are not used. {error}", "warning")
        return plan(engine, Profile()).noting(note)
    if profile.better_engine and (better := profiles.better_engine(profile)):
        text = (
            f"It runs on {better.name}, which `stoker tune` measured "
            f"{profile.better_engine.gain:.2f}x as fast. STOKER_ENGINE={engine.name} prevents that."
        )
        with contextlib.suppress(StokerError, OSError):  # It may lack one of the user's flags.
            return plan(better, profiles.load(better)).noting(Note("tuned-engine", text))
    return plan(engine, profile)


def plan_model(
    model: Model,
    config: ModelConfig,
    engine: Engine,
    settings: Settings,
    *,
    held: Mapping[str, int] = NOTHING_HELD,
    vram: Sequence[int] | None = None,
    ram: int | None = None,
    shrink: bool = False,
    workers: Workers | None = None,
) -> LaunchPlan:
    """Plans a resolved config. Loads nothing, and raises DoesNotFitError for what does not fit.

    `held` is what stoker's loaded models could give back on each device. `vram` and `ram` are the
    bytes of another machine. `shrink` is for the retry after running out of memory.
    """
    header = model_facts(model.weights)
    engine, notes = engine_for(model, engine, settings)
    if cause := failures.kernel_failure(settings.paths, model, engine):
        engine = failures.as_stock(engine)
        notes.append(failures.stock_kernels_note(cause))
    model, projector = _find_projector(model, config, settings)
    model = _with_inner_projector(model, header)
    draft = _find_draft(model, config, settings)
    machine = survey(engine, config, settings, held, vram, ram)
    if engine.devices and not machine.gpus and vram is None:
        notes.append(GPU_LOST)
    if addresses := checked_workers(config, engine):
        remote = (workers or Workers()).gpus(engine, addresses)
        machine = replace(machine, gpus=(*remote, *machine.gpus))
    facts = LaunchFacts(model, header, engine, machine, projector, draft)
    plan = _corrected(plan_launch(config, facts, shrink=shrink), model)
    plan = with_template(plan, model, settings.paths)
    plan = failures.without_known_failures(settings.paths, model, plan)
    env = {**plan.env, **engine.env, **variables_for(engine.kernels)}
    return replace(plan, env=env).noting(*notes)


def engine_for(model: Model, engine: Engine, settings: Settings) -> tuple[Engine, list[Note]]:
    """Returns `engine`, or Ollama's for a model that only its patched llama.cpp can read."""
    reason = patch_needed(model)
    if reason is None or is_ollamas(Path(engine.command[-1])):
        return engine, []
    patched = Engines(settings).ollamas()
    if patched is None:
        raise EngineError(
            f"{reason} Or install Ollama 0.30 or later, whose engine stoker then uses for it."
        )
    notes = [Note("ollama-engine", f"It runs on {patched.command[-1]}. {reason}")]
    if (gpu := best_gpu(hardware.detect())) and not can_use(patched, gpu):
        text = (
            f"THE GPU IS NOT USED ({gpu.name}): Ollama's engine, which this model needs, cannot "
            "use it. Update Ollama and the driver, or pull a GGUF that llama.cpp reads."
        )
        notes.append(Note(GPU_UNUSED, text, "warning"))
    return patched, notes


def _find_projector(
    model: Model, config: ModelConfig, settings: Settings
) -> tuple[Model, ModelFacts | None]:
    """Returns the model with MMPROJ, a file or a stored model's projector, and that header."""
    if name := config.projector_name:
        try:
            path = _file(name, model) or Store(settings.paths).find(name).projector
        except NotFoundError:
            path = None
        if path is None:
            raise InputError(f"The projector {name} is not there. Correct MMPROJ or remove it.")
        model = replace(model, projector=path)
    if model.projector is None:
        return model, None
    facts = model_facts([model.projector])
    if not is_projector(facts):
        raise InputError(f"{model.projector} is not a projector. Give the model's mmproj file.")
    return model, facts


def _with_inner_projector(model: Model, header: ModelFacts) -> Model:
    """Ollama's engine finds the vision tensors in a model's file when given it as the projector."""
    if model.projector or header.architecture not in _WITH_INNER_PROJECTOR:
        return model
    has_them = any(name.startswith("v.") for name in header.tensors)
    return replace(model, projector=model.weights[0]) if has_them else model


def _find_draft(model: Model, config: ModelConfig, settings: Settings) -> DraftFile:
    """A flag's draft must be there. A preset's may be missing, which the planner notes."""
    if path := config.draft_model:
        return DraftFile(header=model_facts(open_file(path).weights))
    name = config.draft_name
    if not name:
        return DraftFile()
    try:
        file = _file(name, model)
        draft = open_file(file) if file else Store(settings.paths).find(name)
        facts = model_facts(draft.weights)
    except StokerError as error:
        return DraftFile(error=str(error))
    is_main = draft.weights[0].samefile(model.weights[0])
    return DraftFile(str(draft.weights[0]), facts, is_main_model=is_main)


def _file(name: str, model: Model) -> Path | None:
    """Returns the file of that name, as given or beside the model."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - it leaves an unknown ~user be
    return next(filter(os.path.isfile, (path.absolute(), model.weights[0].parent / path)), None)


def _corrected(plan: LaunchPlan, model: Model) -> LaunchPlan:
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
                flag = f"--yarn-beta-{name}"
                yield unread_choice(flag, f"{beta:g}", Source.STOKER, "the model's own")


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
