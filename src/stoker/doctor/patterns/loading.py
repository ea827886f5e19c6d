"""Patterns for a load: where a run begins, where the model went, and how long it took."""

import re
from functools import partial

from stoker.doctor.patterns.devices import gpu_works
from stoker.doctor.patterns.matching import ANY_LINE, LogState, Patterns
from stoker.doctor.patterns.values import DURATION, NUMBER, SIZE, seconds, size_in_bytes, timestamp
from stoker.doctor.run import LONG_LOAD_SECONDS, BufferKey, LayerSplit
from stoker.engine.info import RAM
from stoker.engine.log import BUFFER, LAYERS, device_of

PATTERNS = Patterns()

_FLASH_ATTENTION = {"auto": "auto", "1": "on", "enabled": "on", "true": "on"}

_MOST_BUFFERS = 100
_GPU_LIBRARY = re.compile(r"(?:library=|offload to )(?:cuda|rocm|metal|vulkan)", re.IGNORECASE)
_ESTIMATE = (
    r"(?:layers\.requested=(-?\d{1,6}) )?\blayers\.model=(\d{1,4}) layers\.offload=(\d{1,4}) "
)

# Ollama announces one load to every request that waited for it.
_ECHO_SECONDS = 2
# A greater gap is between two clocks.
_LONGEST_LOAD = 3 * 3600
# Seconds: of progress seen, and of a whole load at that pace.
_LONG_ENOUGH_TO_JUDGE = 30
_CREEPING_LOAD = 300


@PATTERNS.on(r"server config\W+env=", r"\bListening on \S+ \(version ([\w.-]+)")
def _server_starts(log: LogState, version: str = "") -> None:
    meaning = "listening" if version else "configured"
    if log.run.says(meaning, "listening", "loading", "ready", "failure"):
        log.next_run()
        log.run.gpus = []
    log.note(meaning)
    if version:
        log.run.version = log.fact(f"Ollama {version}")


# Until 2025, Ollama said no more than this when a request's options differed.
PATTERNS.followed(
    r"evaluating already loaded",
    {r"resetting model to expire immediately": lambda log: log.note("reload-decided")},
)


@PATTERNS.on(r"discovering available GPUs")
def _discovery_begins(log: LogState) -> None:
    log.open_run()
    log.note("discovering")


@PATTERNS.on(r"inference compute", r'msg="system memory')
def _discovery_ends(log: LogState) -> None:
    """Ollama tries each library on each GPU, and expects some of them to crash."""
    if log.run.says("discovering") and "library=cpu" not in log.text:
        log.run.forget("failure", "gpu-unsupported")
    log.run.forget("discovering")


@PATTERNS.on(r"(?:^|[$#>%]\s*)(?:\w+=\S* )*(?:\S*[/\\])?\bllama-(?:cli|server|bench)\b\S* -")
def _command(log: LogState) -> None:
    """A GPU that works for this command does not undo what the last one said."""
    if log.run.backends and not log.run.says("launched"):
        log.next_run()


PATTERNS.add(
    LogState.open_run,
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


@PATTERNS.on(
    r'starting (?:llama server|llama-server|runner)\W+cmd=.*--model ([^"]+?)(?: --|"|$)',
    r'^cmd=.*--model ([^"]+?)(?: --|"|$)',
    r"\.go:\d+: starting llama runner",
    r"spawning server instance with name=(\S+)",
    r"\[JIT\] Requested model \((\S+)\) is not loaded",
)
def _runner_starts(log: LogState, model: str = "") -> None:
    log.run.forget("discovering")
    _announce(log, "launched", model)


@PATTERNS.on(r'new model will fit in .* model=("[^"]+|\S+)')
def _scheduled(log: LogState, model: str) -> None:
    _announce(log, "scheduled", model.lstrip('"'))


def _announce(log: LogState, meaning: str, model: str) -> None:
    """Notes that a load begins. A second such line is of another run, unless it is a copy."""
    if log.run.says(meaning) and log.run.quotes(meaning)[0].text != log.quote().text:
        log.next_run()
    log.open_run()
    log.note(meaning)
    if (time := timestamp(log.text)) is not None:
        log.run.loaded_at = log.fact(time)
    if model:
        _name_model(log, model)


@PATTERNS.on(
    r"loaded meta data with .* tensors from (.+?)(?: \(version|$)",
    r"llama\.cpp: loading model from (.+)",
    r"load_model: loading model '(.+)'",
)
def _model(log: LogState, path: str) -> None:
    log.open_run()
    log.load_began = timestamp(log.text) or log.load_began
    if not log.text.endswith(">"):
        _name_model(log, path)


def _name_model(log: LogState, path: str) -> None:
    log.run.model = log.fact(path.replace("\\", "/").rpartition("/")[2][:100])


PATTERNS.fact("blocks", int, r"\bn_layer = (\d{1,4})\b", r"\.block_count u32 = (\d{1,4})\b")
PATTERNS.fact("blocks", lambda with_output: int(with_output) - 1, r'"model layers"=(\d{1,4})\b')
PATTERNS.fact(
    "planned_layers",
    lambda most, total: LayerSplit(min(int(most), int(total)), int(total)),
    r"loading up to ([1-9]\d{0,3}) (?:\w+ )?\bGPU layers out of (\d{1,4})",
)


@PATTERNS.on(LAYERS.pattern)
def _layers(log: LogState, on_gpu: str, total: str) -> None:
    if log.run.layers and log.run.says("ready"):
        log.next_run()
    log.run.layers = log.fact(LayerSplit(int(on_gpu[:6]), int(total[:6])))
    log.note("loading")


@PATTERNS.on(r"offloading (\d{1,4}) (?:repeating )?layers to GPU")
def _repeating_layers(log: LogState, on_gpu: str) -> None:
    """Builds before mid-2023 say no more than this."""
    if (blocks := log.run.blocks) and int(on_gpu) < blocks.value:
        log.run.planned_layers = log.fact(LayerSplit(int(on_gpu), blocks.value))


@PATTERNS.on(_ESTIMATE)
def _estimate(log: LogState, requested: str, layers: str, fitting: str) -> None:
    asked, total, line = int(requested or -1), int(layers), log.match.string
    is_cpu = "library=cpu" in line or "offload to cpu" in line
    on_gpu = 0 if is_cpu else min(asked, total) if asked >= 0 else int(fitting)
    log.run.planned_layers = log.fact(LayerSplit(on_gpu, total))
    if on_gpu:
        log.run.forget("no-room")  # It was said of another GPU, or of an earlier estimate.
        log.note("gpu-present")
    elif asked < 0 and not is_cpu and _GPU_LIBRARY.search(line):
        log.note("no-room")


@PATTERNS.on(r"Operation:commit .* GPULayers:(\d{1,4})\[(.*)")
def _layout(log: LogState, on_gpu: str, ranges: str) -> None:
    """The GPUs get the last layers, so a layer's number shows how many come before it."""
    if int(on_gpu) <= max(map(int, re.findall(r"\.\.(\d{1,4})\)", ranges)), default=0):
        log.note("partly-on-gpu")


@PATTERNS.on(
    r"filling dense layers back-to-front",
    r"converting dense-only layers to full layers",
    r"with all MoE tensors moved to system memory",
)
def _moves_layers(log: LogState) -> None:
    """Among several GPUs, fitting may only have moved layers from one to another."""
    if log.run.says("one-gpu-is-short"):
        log.note("partly-on-gpu")


@PATTERNS.on(r"fit_impl: - .*: (\d{1,4}) layers, \d+ MiB used")
def _fitted(log: LogState, on_gpu: str) -> None:
    if log.run.says("one-gpu-is-short"):
        log.note("partly-on-gpu" if int(on_gpu) else "no-room")


@PATTERNS.on(r"\blayers\.(?:requested|model)=-?\d{1,6}$", r'msg="?\boffload\b[^=]*(?:=\w+)?$')
def _wrapped_estimate(log: LogState) -> None:
    log.next_line = {ANY_LINE: partial(_rest_of_estimate, start=log.text)}


def _rest_of_estimate(log: LogState, start: str) -> None:
    if match := re.search(_ESTIMATE, f"{start} {log.message}"):
        log.handle(_estimate, match)


@PATTERNS.on(rf'layers\.real=[1-9].*required\.full="({SIZE})" memory\.required\.partial="({SIZE})"')
def _estimate_of_2024(log: LogState, whole: str, part: str) -> None:
    if "layers.requested=-1" in log.text and size_in_bytes(part) < size_in_bytes(whole):
        log.note("partly-on-gpu")


@PATTERNS.on(
    rf"(?<!\S){BUFFER.pattern}",
    r"(?<!\S)(\S+) (model|KV) buffer size = (\d+,\d+) MiB",
    r"tensors: (\w+)()\s+buffer size = (\d+[.,]\d+) MiB",
)
def _buffer(log: LogState, name: str, kind: str, mebibytes: str) -> None:
    buffer = BufferKey(name.rpartition(":")[2], kind or "model")
    size = size_in_bytes(f"{mebibytes.replace(',', '.')} MiB")
    if not log.run.says("allocating"):  # What is there is Ollama's estimate.
        log.run.buffers.clear()
    log.note("allocating")
    log.note("loading")
    known = log.run.buffers.get(buffer) if buffer.kind == "model" else None
    # Each file of a split model has a line. An equal line is more likely one printed twice.
    if known and known.value != size and log.number - known.evidence.line <= 2:
        size += known.value
    _hold(log, buffer, size)
    if size and buffer.kind == "model" and device_of(buffer.device) != RAM:
        gpu_works(log)


@PATTERNS.on(rf'msg="(model weights|kv cache)" (?:device|buffer)=(\w+) size="({SIZE})"')
def _estimated_buffer(log: LogState, kind: str, name: str, size: str) -> None:
    if not log.run.says("allocating"):
        _hold(log, BufferKey(name, "KV" if kind.startswith("kv") else "model"), size_in_bytes(size))


def _hold(log: LogState, buffer: BufferKey, size: int) -> None:
    if len(log.run.buffers) < _MOST_BUFFERS:
        log.run.buffers[buffer] = log.fact(size)


@PATTERNS.on(rf'runner\.size="({SIZE})" runner\.vram="({SIZE})"')
def _runner_size(log: LogState, size: str, vram: str) -> None:
    if not log.run.layers and 0 < size_in_bytes(vram) < 0.85 * size_in_bytes(size):
        log.note("partly-on-gpu")


@PATTERNS.on(
    r"graph splits = (?:\d+ \(with bs=\d+\), )(?P<of_token>\d{1,6}) \(with bs=1\)",
    r"graph splits\b(?: =| \(measure\):|:) (?P<only>\d{1,6})(?![\d\s]*\(w|\d|\s*\(?>$|, nodes)",
    r"\bgraph\b(?: \(pp [^)]*\))?: nodes = [\d/\s]+, splits = (?:\d+ / )?(?P<of_token>\d{1,6}),",
)
def _splits(log: LogState, of_token: str = "", only: str = "") -> None:
    run, splits = log.run, int(of_token or only)
    # A smaller graph that follows is of a second context, such as one for drafts.
    if not (run.splits and run.says("ready") and run.splits.value > splits):
        run.splits = log.fact(splits)
    # Until late 2024 the only figure was that of a whole batch; since then it is of both.
    if only and "llama_new_context_with_model" in log.text and not run.says("since-late-2024"):
        log.note("splits-may-be-of-batch")
    _loaded(log)


@PATTERNS.on(r"compute graph\W+nodes=\d+ splits=(\d{1,6})\b")
def _splits_of_batch(log: LogState, splits: str) -> None:
    log.run.splits = log.fact(int(splits))
    log.note("splits-may-be-of-batch")


@PATTERNS.on(r"## SPLIT #(\d{1,6}): CPU # [1-9]")
def _split_on_cpu(log: LogState, index: str) -> None:
    """Reads GGML_SCHED_DEBUG. The splits of a batch whose weights are copied over are the GPU's."""
    if log.run.splits is None or log.run.splits.value <= int(index):
        log.run.splits = log.fact(int(index) + 1)


PATTERNS.fact(
    "context", int, r"\bn_ctx = (\d{1,9})$", r"--ctx-size (\d{1,9})\b", r"KvSize:(\d{1,9})\b"
)
PATTERNS.fact(
    "flash_attention",
    lambda word: _FLASH_ATTENTION.get(word.lower(), "off"),
    r"flash_attn = (\w+)",
    r"Flash Attention was auto, set to (\w+)",
    r"FlashAttention:(\w+)",
)


@PATTERNS.on(rf"llama(?: runner|-server) started in ({NUMBER}) seconds")
def _runner_started(log: LogState, took: str) -> None:
    run, time = log.run, timestamp(log.text)
    if time is not None and run.loaded_at:
        is_echo = abs(time - run.loaded_at.value) <= _ECHO_SECONDS
    else:
        is_echo = run.load_seconds is not None and abs(float(took) - run.load_seconds.value) < 0.5
    if run.says("started") and not is_echo:
        log.next_run()
    log.note("started")
    _loaded(log)
    log.run.load_seconds = log.fact(float(took))
    if time is not None:
        log.run.loaded_at = log.fact(time)


PATTERNS.fact("load_seconds", seconds, rf"load duration: ({DURATION})")
PATTERNS.fact("load_seconds", float, rf"Loaded (?:the model|\S+) in ({NUMBER}) seconds")
PATTERNS.fact("load_seconds", lambda nanos: int(nanos) / 1e9, r'"load_duration":\s*(\d{1,15})\b')


@PATTERNS.on(r"waiting for llama(?: runner|-server) to start responding")
def _waits_for_runner(log: LogState) -> None:
    log.load_began = timestamp(log.text)


@PATTERNS.on(r"model load progress (0\.\d\d)")
def _progress(log: LogState, share: str) -> None:
    if (now := timestamp(log.text)) is None:
        return
    began, done = log.first_progress = log.first_progress or (now, float(share))
    log.run.forget("creeping")
    if now - began >= max(_LONG_ENOUGH_TO_JUDGE, _CREEPING_LOAD * (float(share) - done)):
        log.note("creeping")


@PATTERNS.on(
    r"model load progress \d",
    r"waiting for \S+ to become available",
    r"load_tensors: (?:ggml ctx size|loading model tensors|offloaded)",
)
def _still_loading(log: LogState) -> None:
    """A log that ends in the middle of a load still shows how long it had taken by then."""
    if log.run.says("ready", "failure") or (now := timestamp(log.text)) is None:
        return
    if log.load_began is None:
        log.load_began = now
    elif LONG_LOAD_SECONDS <= now - log.load_began < _LONGEST_LOAD:
        log.run.load_seconds = log.fact(now - log.load_began)


PATTERNS.message("ready", r"all slots are idle")


@PATTERNS.on(
    r"(?:main|llama_server|\[main\]):? model loaded",
    r"server is listening on",
    r"initializing(?: slots)?, n_slots =",
    r"Load Text Model OK: True",
)
def _loaded(log: LogState) -> None:
    if not log.run.says("failure"):
        log.run.forget("out-of-vram", "out-of-ram", "out-of-some-memory")
    began, log.load_began = log.load_began, None
    ended = None if began is None else timestamp(log.text)
    if began is not None and ended is not None and 0 <= ended - began < _LONGEST_LOAD:
        log.run.load_seconds = log.fact(ended - began)
    log.note("ready")
