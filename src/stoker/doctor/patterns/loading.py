"""Patterns for a load: where a run begins, where the model went, and how long it took."""

import functools
import re

from stoker.doctor.patterns.devices import gpu_works
from stoker.doctor.patterns.log import (
    DURATION,
    NUMBER,
    SIZE,
    LogState,
    Match,
    Patterns,
    seconds,
    size_in_bytes,
    timestamp,
)
from stoker.doctor.patterns.matching import without_prefix
from stoker.doctor.run import LONG_LOAD_SECONDS, BufferKey, LayerSplit, Run
from stoker.engine.info import RAM
from stoker.engine.log import BUFFER, LAYERS, device_of

PATTERNS = Patterns()

_MOST_BUFFERS = 100
_GPU_LIBRARY = re.compile(r"(?:library=|offload to )(?:cuda|rocm|metal|vulkan)", re.IGNORECASE)
_ESTIMATE = (
    r"(?:layers\.requested=(?P<asked>-?\d{1,6}) )?\blayers\.model=(?P<total>\d{1,4}) "
    r"layers\.offload=(?P<fit>\d{1,4}) "
)

# Ollama announces one load to every request that waited for it.
_ECHO_SECONDS = 2
# A greater gap is between two clocks.
_LONGEST_LOAD = 3 * 3600
# Seconds: of progress seen, and of a whole load at that pace.
_LONG_ENOUGH_TO_JUDGE = 30
_CREEPING_LOAD = 300


@PATTERNS.on(r"server config\W+env=", r"\bListening on \S+ \(version (?P<v>[\w.-]+)")
def _server_starts(log: LogState, match: Match) -> None:
    meaning = "listening" if "v" in match.groupdict() else "configured"
    if log.run.says(meaning, "listening", "loading", "ready", "failure"):
        log.next_run()
        log.run.gpus = []
    log.note(meaning)
    if meaning == "listening":
        log.run.version = log.fact(f"Ollama {match['v']}")


@PATTERNS.on(r"evaluating already loaded")
def _checks_loaded_model(log: LogState, match: Match) -> None:
    log.next_line_handler = _maybe_reloads


def _maybe_reloads(log: LogState) -> None:
    """Until 2025, Ollama said no more than this when a request's options differed."""
    if "resetting model to expire immediately" in log.text:
        log.note("reload-decided")


@PATTERNS.on(r"discovering available GPUs")
def _discovery_begins(log: LogState, match: Match) -> None:
    log.open_run()
    log.note("discovering")


@PATTERNS.on(r"inference compute", r'msg="system memory')
def _discovery_ends(log: LogState, match: Match) -> None:
    """Ollama tries each library on each GPU, and expects some of them to crash."""
    if log.run.says("discovering") and "library=cpu" not in log.text:
        log.run.forget("failure", "gpu-unsupported")
    log.run.forget("discovering")


@PATTERNS.on(r"(?:^|[$#>%]\s*)(?:\w+=\S* )*(?:\S*[/\\])?\bllama-(?:cli|server|bench)\b\S* -")
def _command(log: LogState, match: Match) -> None:
    """A GPU that works for this command does not undo what the last one said."""
    if log.run.backends and not log.run.says("launched"):
        log.next_run()


@PATTERNS.on(
    r"^Log start",
    r"ggml_(?:cuda_init|init_cublas):",
    r"ggml_vulkan: Found \d",
    r"load_backend: loaded",
    r"log_info: verbosity",
    r"\bbuild\b(?::| =) \d+ \(\w+\)",
    r"load_model: loading model",
    r"using device \w+\d \(",
    r'msg="system memory',
    r'msg="?\boffload\b',
    r"new model will fit in",
    r"selecting (?:requested )?single GPU",
)
def _load_begins(log: LogState, match: Match) -> None:
    log.open_run()


@PATTERNS.on(
    r"starting (?:llama server|llama-server|runner)\W+cmd=.*--model (?P<model>[^\"]+?)(?: --|\"|$)",
    r"^cmd=.*--model (?P<model>[^\"]+?)(?: --|\"|$)",
    r"\.go:\d+: starting llama runner",
    r"spawning server instance with name=(?P<model>\S+)",
    r"\[JIT\] Requested model \((?P<model>\S+)\) is not loaded",
)
def _runner_starts(log: LogState, match: Match) -> None:
    log.run.forget("discovering")
    if log.run.says("launched") and log.run.quotes("launched")[0].text != log.quote().text:
        log.next_run()
    log.open_run()
    log.note("launched")
    if (time := timestamp(log.text)) is not None:
        log.run.loaded_at = log.fact(time)
    if model := match.groupdict().get("model"):
        _name_model(log, model)


@PATTERNS.on(r'new model will fit in .* model=("[^"]+|\S+)')
def _scheduled(log: LogState, match: Match) -> None:
    if log.run.says("scheduled") and log.run.quotes("scheduled")[0].text != log.quote().text:
        log.next_run()
    log.note("scheduled")
    _name_model(log, match[1].lstrip('"'))
    if (time := timestamp(log.text)) is not None:
        log.run.loaded_at = log.fact(time)


@PATTERNS.on(
    r"loaded meta data with .* tensors from (.+?)(?: \(version|$)",
    r"llama\.cpp: loading model from (.+)",
    r"load_model: loading model '(.+)'",
)
def _model(log: LogState, match: Match) -> None:
    log.open_run()
    log.load_began = timestamp(log.text) or log.load_began
    if not log.text.endswith(">"):
        _name_model(log, match[1])


def _name_model(log: LogState, path: str) -> None:
    log.run.model = log.fact(path.replace("\\", "/").rpartition("/")[2][:100])


@PATTERNS.on(r"\bn_layer = (\d{1,4})\b", r"\.block_count u32 = (\d{1,4})\b")
def _blocks(log: LogState, match: Match) -> None:
    log.run.blocks = log.fact(int(match[1]))


@PATTERNS.on(r'"model layers"=(\d{1,4})\b')
def _layers_with_output(log: LogState, match: Match) -> None:
    log.run.blocks = log.fact(int(match[1]) - 1)


@PATTERNS.on(r"loading up to ([1-9]\d{0,3}) (?:\w+ )?\bGPU layers out of (\d{1,4})")
def _estimate_of_2023(log: LogState, match: Match) -> None:
    log.run.planned_layers = log.fact(LayerSplit(min(int(match[1]), int(match[2])), int(match[2])))


@PATTERNS.on(LAYERS.pattern)
def _layers(log: LogState, match: Match) -> None:
    layers = LayerSplit(int(match[1][:6]), int(match[2][:6]))
    if log.run.layers and log.run.says("ready"):
        log.next_run()
    log.run.layers = log.fact(layers)
    log.note("loading")


@PATTERNS.on(r"offloading (\d{1,4}) (?:repeating )?layers to GPU")
def _repeating_layers(log: LogState, match: Match) -> None:
    """Builds before mid-2023 say no more than this."""
    if (blocks := log.run.blocks) and int(match[1]) < blocks.value:
        log.run.planned_layers = log.fact(LayerSplit(int(match[1]), blocks.value))


@PATTERNS.on(_ESTIMATE)
def _estimate(log: LogState, match: Match) -> None:
    asked, total = int(match["asked"] or -1), int(match["total"])
    is_cpu = "library=cpu" in match.string or "offload to cpu" in match.string
    on_gpu = 0 if is_cpu else min(asked, total) if asked >= 0 else int(match["fit"])
    log.run.planned_layers = log.fact(LayerSplit(on_gpu, total))
    if on_gpu:
        log.run.forget("no-room")  # It was said of another GPU, or of an earlier estimate.
        log.note("gpu-present")
    elif asked < 0 and not is_cpu and _GPU_LIBRARY.search(match.string):
        log.note("no-room")


@PATTERNS.on(r"Operation:commit .* GPULayers:(\d{1,4})\[(.*)")
def _layout(log: LogState, match: Match) -> None:
    """The GPUs get the last layers, so a layer's number shows how many come before it."""
    last = max(map(int, re.findall(r"\.\.(\d{1,4})\)", match[2])), default=0)
    if int(match[1]) <= last:
        log.note("partly-on-gpu")


@PATTERNS.on(
    r"filling dense layers back-to-front",
    r"converting dense-only layers to full layers",
    r"with all MoE tensors moved to system memory",
)
def _fills_layers(log: LogState, match: Match) -> None:
    if log.run.says("one-gpu-is-short"):
        log.note("partly-on-gpu")


@PATTERNS.on(r"fit_impl: - .*: (\d{1,4}) layers, \d+ MiB used")
def _fitted(log: LogState, match: Match) -> None:
    """Among several GPUs, fitting may only have moved layers from one to another."""
    if log.run.says("one-gpu-is-short"):
        log.note("partly-on-gpu" if int(match[1]) else "no-room")


@PATTERNS.on(r"\blayers\.(?:requested|model)=-?\d{1,6}$", r'msg="?\boffload\b[^=]*(?:=\w+)?$')
def _wrapped_estimate(log: LogState, match: Match) -> None:
    log.next_line_handler = functools.partial(_rest_of_estimate, log.text)


def _rest_of_estimate(start: str, log: LogState) -> None:
    if match := re.search(_ESTIMATE, f"{start} {without_prefix(log.text)}"):
        _estimate(log, match)


@PATTERNS.on(rf'layers\.real=[1-9].*required\.full="({SIZE})" memory\.required\.partial="({SIZE})"')
def _estimate_of_2024(log: LogState, match: Match) -> None:
    if "layers.requested=-1" in log.text and size_in_bytes(match[2]) < size_in_bytes(match[1]):
        log.note("partly-on-gpu")


@PATTERNS.on(
    rf"(?<!\S){BUFFER.pattern}",
    r"(?<!\S)(\S+) (model|KV) buffer size = (\d+,\d+) MiB",
    r"tensors: (\w+)()\s+buffer size = (\d+[.,]\d+) MiB",
)
def _buffer(log: LogState, match: Match) -> None:
    run, name, kind = log.run, match[1].rpartition(":")[2], match[2] or "model"
    size = size_in_bytes(f"{match[3].replace(',', '.')} MiB")
    if not run.says("allocating"):  # What is there is Ollama's estimate.
        run.buffers.clear()
    log.note("allocating")
    log.note("loading")
    buffer = BufferKey(name, kind)
    known = run.buffers.get(buffer)
    # Each file of a split model has a line. An equal line is more likely one printed twice.
    if kind == "model" and known and known.value != size and log.number - known.evidence.line <= 2:
        size += known.value
    _hold(log, buffer, size)
    if size and kind == "model" and device_of(name) != RAM:
        gpu_works(log)


@PATTERNS.on(rf'msg="(model weights|kv cache)" (?:device|buffer)=(\w+) size="({SIZE})"')
def _weights(log: LogState, match: Match) -> None:
    if not log.run.says("allocating"):
        kind = "KV" if match[1].startswith("kv") else "model"
        _hold(log, BufferKey(match[2], kind), size_in_bytes(match[3]))


@PATTERNS.on(rf'runner\.size="({SIZE})" runner\.vram="({SIZE})"')
def _runner_size(log: LogState, match: Match) -> None:
    if not log.run.layers and 0 < size_in_bytes(match[2]) < 0.85 * size_in_bytes(match[1]):
        log.note("partly-on-gpu")


def _hold(log: LogState, buffer: BufferKey, size: int) -> None:
    if len(log.run.buffers) < _MOST_BUFFERS:
        log.run.buffers[buffer] = log.fact(size)


@PATTERNS.on(
    r"graph splits = (?:\d+ \(with bs=\d+\), )(?P<single>\d{1,6}) \(with bs=1\)",
    r"graph splits\b(?: =| \(measure\):|:) (?P<any>\d{1,6})(?![\d\s]*\(w|\d|\s*\(?>$|, nodes)",
    r"\bgraph\b(?: \(pp [^)]*\))?: nodes = [\d/\s]+, splits = (?:\d+ / )?(\d{1,6}),",
)
def _splits(log: LogState, match: Match) -> None:
    run = log.run
    # A smaller graph that follows is of a second context, such as one for drafts.
    if not (run.splits and run.says("ready") and run.splits.value > int(match[1])):
        run.splits = log.fact(int(match[1]))
    # Until late 2024 the one figure was that of a whole batch; since then it is of both.
    is_old = "llama_new_context_with_model" in log.text and not run.says("since-late-2024")
    if match.lastgroup == "any" and is_old:
        log.note("splits-may-be-of-batch")
    _loaded(log, match)


@PATTERNS.on(r"compute graph\W+nodes=\d+ splits=(\d{1,6})\b")
def _splits_of_batch(log: LogState, match: Match) -> None:
    log.run.splits = log.fact(int(match[1]))
    log.note("splits-may-be-of-batch")


@PATTERNS.on(r"## SPLIT #(\d{1,6}): CPU # [1-9]")
def _split_on_cpu(log: LogState, match: Match) -> None:
    """Reads GGML_SCHED_DEBUG's output.

    The splits of a batch whose weights are copied over are the GPU's.
    """
    if log.run.splits is None or log.run.splits.value <= int(match[1]):
        log.run.splits = log.fact(int(match[1]) + 1)


@PATTERNS.on(r"\bn_ctx = (\d{1,9})$", r"--ctx-size (\d{1,9})\b", r"KvSize:(\d{1,9})\b")
def _context(log: LogState, match: Match) -> None:
    log.run.context = log.fact(int(match[1]))


@PATTERNS.on(
    r"flash_attn = (\w+)", r"Flash Attention was auto, set to (\w+)", r"FlashAttention:(\w+)"
)
def _flash_attention(log: LogState, match: Match) -> None:
    word = match[1].lower()
    state = "auto" if word == "auto" else "on" if word in ("1", "enabled", "true") else "off"
    log.run.flash_attention = log.fact(state)


@PATTERNS.on(rf"llama(?: runner|-server) started in ({NUMBER}) seconds")
def _runner_started(log: LogState, match: Match) -> None:
    time = timestamp(log.text)
    if log.run.says("started") and not _is_echo(log.run, time, float(match[1])):
        log.next_run()
    log.note("started")
    _loaded(log, match)
    log.run.load_seconds = log.fact(float(match[1]))
    if time is not None:
        log.run.loaded_at = log.fact(time)


def _is_echo(run: Run, time: float | None, took: float) -> bool:
    if time is not None and run.loaded_at:
        return abs(time - run.loaded_at.value) <= _ECHO_SECONDS
    return run.load_seconds is not None and abs(took - run.load_seconds.value) < 0.5


@PATTERNS.on(rf"load duration: ({DURATION})", rf"Loaded (?:the model|\S+) in ({NUMBER}) seconds")
def _load_duration(log: LogState, match: Match) -> None:
    log.run.load_seconds = log.fact(seconds(match[1]) or seconds(f"{match[1]}s"))


@PATTERNS.on(r'"load_duration":\s*(\d{1,15})\b')
def _load_nanoseconds(log: LogState, match: Match) -> None:
    log.run.load_seconds = log.fact(int(match[1]) / 1e9)


@PATTERNS.on(r"waiting for llama(?: runner|-server) to start responding")
def _waits_for_runner(log: LogState, match: Match) -> None:
    log.load_began = timestamp(log.text)


@PATTERNS.on(r"model load progress (0\.\d\d)")
def _progress(log: LogState, match: Match) -> None:
    if (now := timestamp(log.text)) is None:
        return
    began, done = log.first_progress = log.first_progress or (now, float(match[1]))
    log.run.forget("creeping")
    if now - began >= max(_LONG_ENOUGH_TO_JUDGE, _CREEPING_LOAD * (float(match[1]) - done)):
        log.note("creeping")


@PATTERNS.on(
    r"model load progress \d",
    r"waiting for \S+ to become available",
    r"load_tensors: (?:ggml ctx size|loading model tensors|offloaded)",
)
def _still_loading(log: LogState, match: Match) -> None:
    """A log that ends in the middle of a load still shows how long it had taken by then."""
    if log.run.says("ready", "failure") or (now := timestamp(log.text)) is None:
        return
    if log.load_began is None:
        log.load_began = now
    elif LONG_LOAD_SECONDS <= now - log.load_began < _LONGEST_LOAD:
        log.run.load_seconds = log.fact(now - log.load_began)


@PATTERNS.on(r"all slots are idle")
def _idle(log: LogState, match: Match) -> None:
    log.note("ready")


@PATTERNS.on(
    r"(?:main|llama_server|\[main\]):? model loaded",
    r"server is listening on",
    r"initializing(?: slots)?, n_slots =",
    r"Load Text Model OK: True",
)
def _loaded(log: LogState, match: Match) -> None:
    if not log.run.says("failure"):
        log.run.forget("out-of-vram", "out-of-ram", "out-of-some-memory")
    began, log.load_began = log.load_began, None
    ended = None if began is None else timestamp(log.text)
    if began is not None and ended is not None and 0 <= ended - began < _LONGEST_LOAD:
        log.run.load_seconds = log.fact(ended - began)
    log.note("ready")
