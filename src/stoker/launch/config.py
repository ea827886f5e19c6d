"""`ModelConfig`: how a model is run, as typed values that know who chose them and why."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from functools import cache, cached_property
from typing import Any, Generic, Self, TypeVar, cast, overload

from stoker.launch import values
from stoker.launch.flags import Flags, FlagSpec
from stoker.launch.values import INTEGER, KEYWORD, LIST, MODE, NUMBER, SWITCH, TEXT, whole

T = TypeVar("T")


class Source(IntEnum):
    """Who chose a value. This order is the precedence: a later source wins."""

    DEFAULT = auto()
    """What the preset rules put for a key that is not set."""
    AUTO = auto()
    TUNED = auto()
    RULE = auto()
    """What the preset rules derive from other keys."""
    OLLAMA_VARIABLE = auto()
    VARIABLE = auto()
    MODEL = auto()
    """A Modelfile's parameters, and then the keys that are stored with the model."""
    REQUEST = auto()
    PRESET = auto()
    EXTRA_ARGS = auto()
    SECTION = auto()
    """The model's section of --models-preset, over the section `[*]`."""
    FLAG = auto()
    STOKER = auto()
    """What every launch needs, such as the path of the weights."""


@dataclass(eq=False)
class Setting(Generic[T]):
    """One row of `ModelConfig`. Read from a config it gives the value; from the class, itself."""

    type: values.ValueType[T]
    default: T
    """What holds when nobody chooses, which for most is the engine's own default."""
    flags: str = ""
    """Every spelling that llama-server has had, the usual one first. stoker's own have none."""
    variable: str = ""
    """The name after `LLAMA_ARG_`."""
    off: str = ""
    """The spellings that turn a switch off."""
    automatic: Collection[T] = ()
    """The values with which a user leaves the choice to stoker."""
    accumulates: bool = False
    """Whether the values of all sources add up, as they do in the engine."""
    per_request: bool = False
    """Whether a change applies to the next request, with no reload."""
    name: str = ""

    def __set_name__(self, owner: object, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, config: None, owner: object) -> Self: ...
    @overload
    def __get__(self, config: "ModelConfig", owner: object) -> T: ...
    def __get__(self, config: "ModelConfig | None", owner: object) -> Self | T:
        return self if config is None else config.get(self)

    @cached_property
    def flag(self) -> FlagSpec:
        variable = f"LLAMA_ARG_{self.variable}" if self.variable else None
        hint = "" if self.type is SWITCH else "VALUE"
        return FlagSpec(tuple(self.flags.split()), tuple(self.off.split()), hint, variable)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        """A setting is known by its identity, which must survive the way to a cluster's nodes."""
        if self.type is UNREAD:
            return unread_setting, self.flag.names
        return getattr, (ModelConfig, self.name)


@dataclass(frozen=True)
class Choice(Generic[T]):
    """One value for one setting, with who chose it and why."""

    setting: Setting[T]
    value: T
    source: Source
    reason: str = ""
    flag: str = ""
    """The spelling that it was given in, if any."""


UNREAD = values.ValueType[tuple[str, ...]]("words", lambda text: (text,), " ".join)
"""The type of a flag that stoker passes on unread. Its value is the flag and the words after it."""

# The engine adds up every occurrence of these. Of any other flag it obeys the last.
_ACCUMULATING = frozenset({
    *("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled", "--tags"),
    *("--override-tensor-draft", "--override-kv", "--chat-template-kwargs", "--logit-bias"),
    "--dry-sequence-breaker",
})  # fmt: skip


@cache
def unread_setting(*spellings: str) -> Setting[tuple[str, ...]]:
    accumulates = not _ACCUMULATING.isdisjoint(spellings)
    return Setting(UNREAD, (), " ".join(spellings), accumulates=accumulates, name=spellings[-1])


_NO_NAMES: tuple[str, ...] = ()
_NO_NUMBERS: tuple[float, ...] = ()
_NO_OVERRIDES: tuple[values.TensorOverride, ...] = ()


def _sampling(kind: values.ValueType[T], default: T, flags: str, variable: str = "") -> Setting[T]:
    return Setting(kind, default, flags, variable, per_request=True)


@dataclass(frozen=True)
class ModelConfig:
    """A set of choices, read through the settings below: `config.context` is an int.

    One source gives a partial config, `resolve` joins those, and the planner completes the result.
    """

    choices: tuple[Choice[Any], ...] = ()
    """Of several for one setting, the last counts."""
    engine_flags: Flags | None = field(default=None, compare=False, repr=False)
    """Those of the engine that the config has been checked against."""

    # Files
    weights = Setting(TEXT, "", "-m --model")
    projector = Setting(TEXT, "", "--mmproj -mm")
    projector_name = Setting(TEXT, "")
    """A path or a stored model, which has yet to be found."""
    alias = Setting(TEXT, "", "--alias -a")

    # Context and slots
    context = Setting(whole(0), 0, "-c --ctx-size", "CTX_SIZE")
    """The engine's context size: the tokens of all slots together; 0 is the trained length."""
    request_context = Setting(whole(0), 0)
    """The tokens for each request, as Ollama's `num_ctx` counts. A fixed `context` beats it."""
    min_context = Setting(whole(0), 0)
    """An automatic context grows to give a request so many tokens, if that fits."""
    slot_context = Setting(INTEGER, 0, "--kv-unified-per-slot", "KV_UNIFIED_PER_SLOT")
    slots = Setting(whole(-1, 256), 1, "--parallel -np", "N_PARALLEL", automatic=(-1, 0))
    side_slot = Setting(SWITCH, False)
    kv_unified = Setting(
        SWITCH, False, "--kv-unified -kvu", "KV_UNIFIED", "--no-kv-unified -no-kvu"
    )
    context_shift = Setting(SWITCH, False, "--context-shift", "CONTEXT_SHIFT", "--no-context-shift")
    truncate = Setting(SWITCH, False, per_request=True)

    # Batches and threads
    batch = Setting(whole(1), 2048, "-b --batch-size", "BATCH")
    micro_batch = Setting(whole(1), 512, "-ub --ubatch-size", "UBATCH")
    threads = Setting(whole(-1), 0, "-t --threads", "THREADS")
    prefill_threads = Setting(whole(-1), 0, "--threads-batch -tb")
    flash_attention = Setting(MODE, "auto", "--flash-attn -fa", "FLASH_ATTN")
    warmup = Setting(SWITCH, True, "--warmup", off="--no-warmup")

    # The KV cache
    kv_type = Setting(KEYWORD, "")
    """For whichever of the next two has no key of its own."""
    key_type = Setting(KEYWORD, "f16", "--cache-type-k -ctk", "CACHE_TYPE_K")
    value_type = Setting(KEYWORD, "f16", "--cache-type-v -ctv", "CACHE_TYPE_V")
    full_windows = Setting(SWITCH, False, "--swa-full", "SWA_FULL")
    cache_ram = Setting[int | None](whole(-1), None, "--cache-ram -cram", "CACHE_RAM")
    """The MiB for idle prompts. A preset's `auto` is None."""
    cache_reuse = Setting(INTEGER, 0, "--cache-reuse", "CACHE_REUSE")
    checkpoints = Setting(
        INTEGER, 32, "--ctx-checkpoints -ctxcp --swa-checkpoints", "CTX_CHECKPOINTS"
    )
    checkpoint_step = Setting(
        INTEGER, 8192, "--checkpoint-min-step -cms", "CHECKPOINT_MIN_SPACING_NT"
    )
    empties_idle_slots = Setting(
        SWITCH,
        True,
        "--cache-idle-slots --clear-idle",
        "CACHE_IDLE_SLOTS",
        "--no-cache-idle-slots --no-clear-idle",
    )
    slot_similarity = Setting(NUMBER, 0.1, "--slot-prompt-similarity -sps")
    snapshot_folder = Setting(TEXT, "", "--slot-save-path")
    saves_snapshots = Setting(SWITCH, True)
    isolates_keys = Setting(SWITCH, True)

    # Loading
    load_mode = Setting(KEYWORD, "auto", "--load-mode -lm", "LOAD_MODE", automatic=("auto",))
    # A source turns these three into `load_mode`, which replaced them in llama-server.
    mlock = Setting(SWITCH, False, "--mlock", "MLOCK")
    mmap = Setting(SWITCH, True, "--mmap", "MMAP", "--no-mmap")
    direct_io = Setting(SWITCH, False, "--direct-io -dio", "DIO", "--no-direct-io -ndio")
    repack = Setting(SWITCH, True, "--repack", "REPACK", "--no-repack -nr")
    load_guard = Setting(SWITCH, True)
    keep_alive = Setting[float | None](values.DURATION, None, per_request=True)
    """The seconds that the model stays loaded when idle. None leaves it to the server."""

    # GPUs
    devices = Setting(LIST, _NO_NAMES, "--device -dev", "DEVICE")
    workers = Setting(LIST, _NO_NAMES, "--rpc", "RPC", accumulates=True)
    gpu_layers = Setting[values.Layers](
        values.LAYERS,
        "auto",
        "-ngl --gpu-layers --n-gpu-layers",
        "N_GPU_LAYERS",
        automatic=("auto", -1),
    )
    split_mode = Setting(KEYWORD, "layer", "--split-mode -sm", "SPLIT_MODE")
    tensor_mode = Setting(SWITCH, False)
    """A preset's wish for the split mode `tensor`, which its rules may refuse."""
    tensor_split = Setting(values.PER_GPU, _NO_NUMBERS, "--tensor-split -ts", "TENSOR_SPLIT")
    main_gpu = Setting(INTEGER, 0, "--main-gpu -mg", "MAIN_GPU")
    all_experts_on_cpu = Setting(SWITCH, False, "--cpu-moe -cmoe", "CPU_MOE")
    cpu_experts = Setting(whole(0), 0, "--n-cpu-moe -ncmoe", "N_CPU_MOE")
    cpu_feed_forward = Setting(INTEGER, 0, "--n-cpu-ffn -ncffn", "N_CPU_FFN")
    tensor_overrides = Setting(
        values.OVERRIDES,
        _NO_OVERRIDES,
        "--override-tensor -ot",
        "OVERRIDE_TENSOR",
        accumulates=True,
    )
    kv_on_gpu = Setting(SWITCH, True, "--kv-offload -kvo", "KV_OFFLOAD", "--no-kv-offload -nkvo")
    projector_on_gpu = Setting(
        SWITCH, True, "--mmproj-offload", "MMPROJ_OFFLOAD", "--no-mmproj-offload"
    )
    op_offload = Setting(SWITCH, True, "--op-offload", off="--no-op-offload")
    samples_on_gpu = Setting(SWITCH, False, "--backend-sampling -bs", "BACKEND_SAMPLING")
    engine_fits = Setting(MODE, "on", "--fit -fit", "FIT")
    gpu_margins = Setting(values.PER_GPU, _NO_NUMBERS, "--fit-target -fitt", "FIT_TARGET")
    """The MiB to leave free."""
    # These four become variables of the engine's environment.
    visible_gpus = Setting(TEXT, "")
    cuda_launch_queues = Setting(KEYWORD, "auto")
    cuda_graph_optimisation = Setting(SWITCH, False)
    offload_threshold = Setting(whole(1), 0)

    # Speculation
    speculation = Setting(KEYWORD, "")
    """A preset's SPEC, from which its rules or the planner derive `draft_kinds`."""
    draft_name = Setting(TEXT, "")
    """A path or a stored model, which has yet to be found."""
    draft_kinds = Setting(LIST, _NO_NAMES, "--spec-type", "SPEC_TYPE", accumulates=True)
    default_drafts = Setting(SWITCH, False, "--spec-default")
    draft_model = Setting(TEXT, "", "-md --model-draft --spec-draft-model", "SPEC_DRAFT_MODEL")
    draft_repository = Setting(
        TEXT, "", "--hf-repo-draft --spec-draft-hf -hfd -hfrd", "SPEC_DRAFT_HF_REPO"
    )
    draft_length = Setting(
        INTEGER, 3, "--spec-draft-n-max --draft-max --draft --draft-n", "SPEC_DRAFT_N_MAX"
    )
    min_draft_length = Setting(
        INTEGER, 0, "--spec-draft-n-min --draft-min --draft-n-min", "SPEC_DRAFT_N_MIN"
    )
    draft_sampling = Setting(KEYWORD, "greedy", "--spec-draft-sampling", "SPEC_DRAFT_SAMPLING")
    draft_key_type = Setting(KEYWORD, "f16", "--cache-type-k-draft --spec-draft-type-k -ctkd")
    draft_value_type = Setting(KEYWORD, "f16", "--cache-type-v-draft --spec-draft-type-v -ctvd")
    draft_gpu_layers = Setting[values.Layers](
        values.LAYERS, "auto", "--gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -ngld"
    )
    draft_devices = Setting(LIST, _NO_NAMES, "--device-draft --spec-draft-device -devd")
    synthetic_draft_length = Setting(TEXT, "", "--spec-synth-len", "SPEC_SYNTH_LEN")
    synthetic_draft_rates = Setting(TEXT, "", "--spec-synth-rates", "SPEC_SYNTH_RATES")
    ngram_match = Setting(INTEGER, 12, "--spec-ngram-simple-size-n")
    ngram_length = Setting(INTEGER, 48, "--spec-ngram-simple-size-m")
    ngram_map_length = Setting(INTEGER, 48, "--spec-ngram-map-k-size-m")
    ngram_map4_length = Setting(INTEGER, 48, "--spec-ngram-map-k4v-size-m")
    ngram_mod_match = Setting(INTEGER, 24, "--spec-ngram-mod-n-match")
    ngram_mod_min_length = Setting(INTEGER, 48, "--spec-ngram-mod-n-min")
    ngram_mod_length = Setting(INTEGER, 64, "--spec-ngram-mod-n-max")

    # Embedding and reranking
    embedding_norm = Setting(INTEGER, 2, "--embd-normalize")
    embedding = Setting(SWITCH, False, "--embedding --embeddings", "EMBEDDINGS")
    reranking = Setting(SWITCH, False, "--reranking --rerank", "RERANKING")
    pooling = Setting(KEYWORD, "", "--pooling", "POOLING")

    # Chat
    chat_template = Setting(TEXT, "", "--chat-template", "CHAT_TEMPLATE")
    chat_template_file = Setting(TEXT, "", "--chat-template-file", "CHAT_TEMPLATE_FILE")
    suffix_first = Setting(SWITCH, False, "--spm-infill")
    reasoning = Setting(values.REASONING, "auto", "--reasoning -rea", "REASONING")
    reasoning_budget = Setting(whole(-1), -1, "--reasoning-budget", "THINK_BUDGET")
    reasoning_effort = Setting(KEYWORD, "default")
    preserves_reasoning = Setting(
        SWITCH, False, "--reasoning-preserve", "REASONING_PRESERVE", "--no-reasoning-preserve"
    )

    # Sampling, under Ollama's names: the defaults for requests that give none.
    num_predict = _sampling(whole(-1), -1, "--n-predict -n --predict", "N_PREDICT")
    num_keep = _sampling(INTEGER, 0, "--keep")
    seed = _sampling(whole(-(2**63), 2**63), -1, "--seed -s")
    temperature = _sampling(NUMBER, 0.8, "--temp --temperature")
    top_k = _sampling(whole(-1), 40, "--top-k", "TOP_K")
    top_p = _sampling(NUMBER, 0.95, "--top-p")
    min_p = _sampling(NUMBER, 0.05, "--min-p")
    typical_p = _sampling(NUMBER, 1.0, "--typical --typical-p")
    repeat_last_n = _sampling(INTEGER, 64, "--repeat-last-n")
    repeat_penalty = _sampling(NUMBER, 1.0, "--repeat-penalty")
    presence_penalty = _sampling(NUMBER, 0.0, "--presence-penalty")
    frequency_penalty = _sampling(NUMBER, 0.0, "--frequency-penalty")
    stop = Setting(
        values.TEXTS, _NO_NAMES, "--reverse-prompt -r", accumulates=True, per_request=True
    )

    # The engine's own reports
    verbose = Setting(SWITCH, False, "--verbose -v --log-verbose")
    log_level = Setting(INTEGER, 3, "--log-verbosity -lv --verbosity", "LOG_VERBOSITY")
    metrics = Setting(SWITCH, False, "--metrics", "ENDPOINT_METRICS")

    unreadable_keys = Setting(values.TEXTS, _NO_NAMES, accumulates=True)
    """The preset keys whose values are passed over, each as `KEY=value`."""

    @property
    def embeds(self) -> bool:
        return self.embedding or self.reranking

    @property
    def has_adapters(self) -> bool:
        return bool(self.unread("--lora", "--lora-scaled"))

    def get(self, setting: Setting[T]) -> T:
        return cast("T", self._values.get(setting, setting.default))

    def choice(self, setting: Setting[T]) -> Choice[T] | None:
        return self._strongest.get(setting)

    def has(self, *settings: Setting[Any]) -> bool:
        return any(setting in self._strongest for setting in settings)

    def is_automatic(self, setting: Setting[Any]) -> bool:
        """Whether the planner may choose a value: there is none, or only an automatic one."""
        choice = self.choice(setting)
        return choice is None or choice.source <= Source.AUTO or choice.value in setting.automatic

    def supports(self, setting: Setting[Any]) -> bool:
        """Whether the engine has a flag for the setting."""
        flags = self.engine_flags
        return flags is not None and any(name in flags for name in setting.flag.spellings)

    def unread(self, *flags: str) -> list[str]:
        """Returns the value of each occurrence of these flags, which stoker does not read."""
        found = (c for c in self.choices if c.setting.type is UNREAD and c.flag in flags)
        return [" ".join(choice.value[1:]) for choice in found]

    def add(self, *choices: Choice[Any]) -> Self:
        return replace(self, choices=(*self.choices, *choices))

    def put(self, *choices: Choice[Any]) -> Self:
        """Returns the config with each choice in the place of the earlier ones for its setting."""
        config = self
        for new in choices:
            old = config.choice(new.setting)
            kept = (c for c in config.choices if c is old or c.setting is not new.setting)
            swapped = tuple(new if choice is old else choice for choice in kept)
            config = replace(config, choices=swapped if old else (*swapped, new))
        return config

    def choose(self, setting: Setting[T], value: T, reason: str) -> Self:
        """Returns the config with an automatic choice, if the setting is open and supported."""
        if not (self.is_automatic(setting) and self.supports(setting)):
            return self
        old = self.choice(setting)
        flag = old.flag if old and setting.type is not SWITCH else ""
        return self.put(Choice(setting, value, Source.AUTO, reason, flag))

    def only(self, is_kept: Callable[[Choice[Any]], object]) -> Self:
        return replace(self, choices=tuple(filter(is_kept, self.choices)))

    def without(self, *settings: Setting[Any]) -> Self:
        return self.only(lambda choice: choice.setting not in settings)

    def settled(self) -> Self:
        """Returns the config without the choices that others override."""
        return self.only(lambda c: c.setting.accumulates or c is self._strongest[c.setting])

    def for_launch(self) -> Self:
        """Returns the config without the model's own defaults for requests.

        Those go with each request, so that changing them reloads nothing, and so that two names
        for the same weights can share an engine.
        """
        return self.only(lambda c: not (c.setting.per_request and c.source is Source.MODEL))

    @cached_property
    def _strongest(self) -> dict[Setting[Any], Choice[Any]]:
        return {choice.setting: choice for choice in self.choices}

    @cached_property
    def _values(self) -> dict[Setting[Any], Any]:
        found: dict[Setting[Any], Any] = {}
        for choice in self.choices:
            setting, value = choice.setting, choice.value
            found[setting] = (*found.get(setting, ()), *value) if setting.accumulates else value
        return found


def unread_choice(flag: str, value: str, source: Source, reason: str) -> Choice[tuple[str, ...]]:
    return Choice(unread_setting(flag), (flag, value), source, reason, flag)


def config_of(choices: Iterable[Choice[Any]]) -> ModelConfig:
    return ModelConfig(tuple(choices))


def by_precedence(choices: Iterable[Choice[Any]]) -> ModelConfig:
    return config_of(sorted(choices, key=lambda choice: choice.source))


SETTINGS: tuple[Setting[Any], ...] = tuple(
    row for row in vars(ModelConfig).values() if isinstance(row, Setting)
)


# For each kind of n-gram, the setting that bounds a draft, or its fixed length.
NGRAM_LENGTHS: dict[str, Setting[int] | int] = {
    "ngram-simple": ModelConfig.ngram_length,
    "ngram-map-k": ModelConfig.ngram_map_length,
    "ngram-map-k4v": ModelConfig.ngram_map4_length,
    "ngram-mod": ModelConfig.ngram_mod_length,
    "ngram-cache": 8,
}


def draft_kinds(config: ModelConfig) -> list[str]:
    """Returns the kinds of speculation that the engine will run."""
    if config.draft_model and not config.has(ModelConfig.draft_kinds):
        return ["draft-simple"]
    return [kind for kind in config.draft_kinds if kind != "none"]


def longest_draft(config: ModelConfig) -> int:
    bounds = (NGRAM_LENGTHS.get(kind, ModelConfig.draft_length) for kind in draft_kinds(config))
    return max((max(b if isinstance(b, int) else config.get(b), 1) for b in bounds), default=0)


def has_drafter(config: ModelConfig) -> bool:
    """Whether a head or a second model drafts, which unlike n-grams has to be loaded."""
    return any(kind not in NGRAM_LENGTHS for kind in draft_kinds(config))
