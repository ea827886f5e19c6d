"""What engines, wrappers and the system say of memory, files, prompts and crashes, by meaning.

A meaning that is a finding's code states that finding. Named groups go into its summary.
"""

from stoker.doctor.patterns.gpu_messages import probes
from stoker.doctor.patterns.log import LogState, Match, Patterns

_GPU = r"(?:CUDA|ROCm|HIP|MUSA|Vulkan|SYCL|Metal|MTL|OpenCL|CANN)\d*(?:_Split|_Private)?"
_HOST = r"(?:CPU\w*|AMX|\w+_Host)"

# Lines that look like one of the others and are not. Nothing else is read from them.
HARMLESS = (
    r"switching to compatibility mode",
    r"evicting a model to make space",
    r"normal during memory fitting",
    r"llama_model_loader: - kv(?!.*block_count)",
    r"failed to (?:mlock|VirtualLock) \d",
    r"MiB of pinned memory: out of memory",
    r"Failed to allocate pinned memory \(",
)

MESSAGES: dict[str, tuple[str, ...]] = {
    "out-of-vram": (
        r"allocating (?P<size>[\d.]+ MiB) on device \d+: \w+ failed: out of memory",
        r"(?:cuda|hip)Malloc failed: out of",
        r"(?:CUDA|ROCm|HIP|MUSA) error(?: 2 at \S+|:) out of memory",
        r"CUDA out of memory",
        r"CUDA_ERROR_OUT_OF_MEMORY",
        r"hipErrorOutOfMemory",
        r"(?:CU|HIP)BLAS_STATUS_ALLOC_FAILED",
        r"CUDA error: the resource allocation failed",
        rf"(?:failed|unable) to allocate {_GPU} buffer",
        r"ErrorOutOfDeviceMemory",
        r"ERROR_OUT_OF_DEVICE_MEMORY",
        r"Device memory allocation of size \d+ failed",
        r"kIOGPUCommandBufferCallbackErrorOutOfMemory",
        r"error:\s*failed to allocate (?:'[\w\s]*' )?buffer, size = (?P<size>[\d.]+ Mi?B)",
        r"allocate \d+ Bytes of memory on device",
        r"CL_MEM_OBJECT_ALLOCATION_FAILURE",
        r"is larger than buffer maximum of",
        r"memory layout cannot be allocated with num_gpu",
        r"cuBLAS error 3 at",
        r"cudaErrorMemoryAllocation",
        r"unable to allocate backend metal buffer",
        r"dpct_malloc: out of memory",
        r"failed to allocate Metal buffer of",
        r"ggml_vulkan: Memory allocation of size \d+ failed",
        r"is too large for the available VRAM",
        r"Not enough VRAM to fit the model",
        r"kIOAccelCommandBufferCallbackErrorOutOfMemory",
        r"malloc \d+ Bytes memory on (?=device)",
        r"ggml_opencl: .* error -4 at",
    ),
    # Lack of memory is the usual reason for these, but not the only one.
    "maybe-out-of-vram": (
        r"command buffer \d+ failed with status 5",
        r"CUBLAS_STATUS_NOT_INITIALIZED",
        r"cuBLAS error 1 at",
        r"CUDA error: the library was not initialized",
        r"failed to initialize (?:CUDA|ROCm): out of memory",
        r"(?:HSA_STATUS|UR_RESULT|PI)_ERROR_OUT_OF_RESOURCES",
    ),
    # These do not say whose memory it is.
    "out-of-some-memory": (
        r"unable to allocate backend buffer",
        r"failed to allocate (?:buffer|memory) for (?:kv|rs) cache",
        r"failed to allocate compute (?:pp |tg )?\bbuffers",
        r"reported out-of-memory during startup",
        r"runtime OOM detected",
        r"failed to allocate output buffer of size",
        r"is too large for the available resources",
        r"requires more RAM or VRAM than available",
    ),
    "system-memory": (r'msg="system memory" total="(?P<size>\d{1,6}\.\d [GT]iB)"',),
    "over-working-set": (r"greater than the recommended max working set size",),
    "other-metal-error": (r"error: .*\(\w+:kIO(?:GPU|Accel)CommandBufferCallback",),
    "out-of-ram": (
        r"requires more system memory(?: \((?P<size>[\d.]+ \w+)\))?",
        r"model request too large for system",
        r"model requires at least [\d.]+\s*Gi?B of (?:total )?memory",
        r"model is too large for system memory",
        r"is too large for this system",
        r"memory layout cannot be allocated\b(?! with)",
        r"MapViewOfFile failed",
        r"exit status 0xc0000(?:017|12d)\b",
        r"cpu_buffer_type_alloc_buffer: failed to allocate",
        rf"(?:failed|unable) to allocate {_HOST} buffer",
        r"insufficient memory \(attempted to allocate (?P<size>[\d.]+ MB)",
        r"std::bad_alloc",
        r"ggml_(?:malloc|calloc): failed to allocate (?P<size>[\d.]+ MB)",
        r"unable to allocate backend CPU buffer",
        r"allocate \d+ Bytes of memory on host",
        r"error: vm_allocate failed",
        r"unable to fit model into system memory",
        r"ERROR_OUT_OF_HOST_MEMORY",
        r"loading model: bad allocation",
        r"mmap failed: (?:Cannot allocate memory|Out of memory)",
        r"fatal error: (?:runtime: )?(?:out of|cannot allocate) memory",
        r"ErrorOutOfHostMemory",
        r"GGML_ASSERT.*mem_buffer != NULL",
        r"paging file is too small",
        r"insufficient system resources",
        r"Out of memory: Kill(?:ed)? process",
        r"oom-kill",
        r"OOM killer",
        r'OOMKilled\b(?!"?:\s*false)',
        r"has terminated: signal: killed",
        r"^(?:zsh: |\S+: line \d+: \d+ |\[\d+\]\+? (?:\d+ )?)?\bKilled\b(?:$|: 9| \S*[./]\S)",
        r"exited with code 137\b",
        r"has terminated: exit status 137\b",
        r"^Getötet$",
        r"^Убито$",
        r"^已杀死$",
        r"is too large for the available RAM",
        r"systemd-oomd killed [1-9]",
        r"terminated by signal SIGKILL",
    ),
    "unknown-architecture": (
        r"""(?:unknown|unsupported) model architecture\b:?\s*['"]?(?P<name>[\w.-]{1,40})?""",
        r"""(?:unknown|unsupported) architecture\b:? ['"](?P<name>[\w.-]{1,40})""",
        r"Error: (?:unknown|unsupported) architecture$",
        r"error loading model architecture: '(?P<name>[\w.-]{1,40})'",
        r"Model type (?P<name>[\w.-]{1,40}) not supported",
        r"unknown pre-tokenizer type",
        r"(?:unknown|unsupported) (?:vision )?\bprojector\b(?: type\b|$)",
        r"unsupported minicpmv version",
        r"error loading model architecture: unknown(?: model)?$",
        r"unknown vision model architecture",
        r"loading model: unknown architecture",
        r"\barchitecture \S+ (?:is )?\bnot (?:yet )?\bsupported",
        r"model is not supported by your version of Ollama",
        r"requires a newer version of Ollama",
        r"loading model vocabulary: unknown tokenizer",
    ),
    "corrupt-model": (
        r"not within the file bounds",
        r"model is corrupted or incomplete",
        r"corrupted model: \d",
        r"incomplete model: \d",
        r"(?:invalid|bad) (?:file |GGUF )?\bmagic\b",
        r"GGUF magic invalid",
        r"unknown \(magic, version\) combination\b(?!: 46554747)",
        r"gguf_init\w*: failed to read (?:magic|key|tensor data)",
        r"gguf_init\w*: (?:bad GGUF version|encountered (?:length|bad_alloc))",
        r"tensor '\S+' has offset \d+, expected",
        r"exceeds remaining file size",
        r"gguf_init\w*: failed to read the tensor data",
        r"gguf_\w+: (?:array size is too large|tensor name \d+ is too long)",
        r"gguf_\w+: duplicate (?:key|tensor)",
        r"key '\S+' has invalid GGUF type",
        r"has invalid ggml type (?:-\d|\d{4})",
        r"string length \d+ exceeds maximum",
        r"tensor '\S+' has wrong size in model file",
        r"error loading model: missing tok_embeddings",
        r"error loading model: read error",
        r"this GGUF file is version \d{3}",
        r"unexpectedly reached end of file",
        r"tensor '\S+' has invalid data",
        r"found tensors with invalid data",
        r"digest mismatch, file must be downloaded",
        r"(?:tensor|gguf|load model|loading model|read \w+).{0,120}: unexpected EOF",
        r"tensor .* exceeds file size",
        r"file (?:was|is) not in GGUF format",
        r"gguf_init\w*: number of (?:tensors|key value pairs) is -?\d+ but must be",
        r"decode ggml\W+error=\W?(?:unexpected )?\bEOF",
        r"SHA mismatch for file",
    ),
    # These also follow a line that names another cause.
    "unreadable": (r"failed to read tensor info", r"gguf_init\w*: failed to read header"),
    # A type's number has at most three digits, in forks too. A longer one is read from damage.
    "engine-too-old": (
        r"has invalid ggml type (?P<type>\d{1,3})\b",
        r"gguf_\w+: invalid type \((?P<type>\d{1,3})\)",
        r"unrecognized tensor type (?P<type>\d{1,3})\b",
        r"GGML_ASSERT.*\btype < GGML_TYPE_COUNT",
        r"this GGUF file is version (?P<version>\d\d?)\b",
        r"unknown \(magic, version\) combination: 46554747",
        r"unknown (?:rope section order|metaspace prepend_scheme)\b: ",
    ),
    "model-too-old": (
        r"of type (?P<type>\d{1,3}) \((?:\w+ )?(?:REMOVED|DEPRECATED)\b",
        r"GGUFv1 is no longer supported",
        r"this format is no longer supported",
    ),
    # Either side may be the older one, or the file may be badly converted.
    "other-format": (
        r"wrong number of tensors",
        r"missing tensor '",
        r"tensor '\S+' (?:not found|has wrong shape)",
        r"key not found in model",
        r"may be incompatible with your version of Ollama",
    ),
    "illegal-instruction": (
        r"(?<!an\s)\billegal (?:hardware )?(?=instruction)(?!instruction was encountered)",
        r"signal: illegal ins",
        r"SIGILL",
        r"cpu feature \w+ was required at build time",
        r"\b0xc000001d\b",
        r"STATUS_ILLEGAL_INSTRUCTION",
        r"EXC_BAD_INSTRUCTION",
        r"status=4/ILL",
        r"trap invalid opcode",
        r"\bexit (?:code|status)\W{1,3}(?:132|3221225501|1073741795)\b",
        r"\bexited\W+(?:with (?:exit )?(?:code|status)\W+)?(?:132|3221225501|1073741795)\b",
        r"\b(?:exited|exit|return) (?:with )?\b(?:exit )?\bcode\b:? -4\b",
        r"WinError -1073741795",
        r"Ungültiger Maschinenbefehl",
        r"Instruction non permise",
        r"Instrucción ilegal",
        r"Instrução ilegal",
        r"Istruzione non consentita",
        r"Illegale Anweisung",
        r"Ongeldige instructie",
        r"Błędna instrukcja",
        r"不正な命令",
        r"Недопустимая инструкция",
        r"非法指令",
    ),
    "port-in-use": (
        r"listen tcp\d? (?P<address>\S{1,60}): bind:",
        r" bind .*socket.*hostname\W+\S+ port\W+(?P<address>\d+)",
        r" bind (?:to|HTTP) server socket",
        r"address already in use",
        r"Only one usage of each socket address",
        r"EADDRINUSE",
        r"\b(?:WinError|Errno|os error) 10048\b.*\bsocket",
        r"failed to bind host port",
        r"error while attempting to bind on address",
        r"port is already allocated",
        r"Ports are not available",
        r"Port (?P<address>\d+) (?:is already|already appears to be) in use",
        r"Cannot find empty port in range",
    ),
    "flash-attention-unavailable": (
        r"flash attention enabled but not supported",
        r"Flash Attention (?:was auto|not supported), set to disabled",
        r"Flash Attention (?:tensor )?is assigned to device CPU",
        r"flash attention (?:is )?not supported (?:by|on|for)\b",
        r"flash_attn (?:is not compatible|requires) .*forcing off",
        r"disabling flash attention for \S+ on",
        r"Unsupported KV type combination for",
    ),
    "prompt-truncated": (
        r"truncating input prompt(?:\W+limit=(?P<limit>\d+) prompt=(?P<tokens>\d+))?",
        r"truncating (?:input|native chat) messages",
        r"input truncated\b(?:, n_ctx = (?P<limit>\d+))?",
        r"input too long: skipped",
        r"entire prompt removed by truncation",
        r"slot context shift\b",
        r"slot \d+: context shift",
        r"context limit hit - shifting",
        r"prompt (?:is )?too long.{0,30}\btruncat\w+",
        r"(?:TruncateMiddle|RollingWindow) policy activated",
        r"\[Context Shifting: Erased [1-9]",
        r"reached the end of the context window so resizing",
    ),
    "slow-load": (
        r"timed out waiting for llama(?: runner|-server) to start(?!\W+context cancel)",
        r"llama runner did not start within",
        r"health check (?:timed out|failed) after",
    ),
    "load-abandoned": (
        r"client connection closed before \S+ finished loading",
        r"waiting for llama(?: runner|-server) to start\W+context canceled",
    ),
    "cpu-no-simd": (r"does not have minimum vector extensions", r"CPU does not have AVX"),
    "no-avx": (
        r"CPU does not have vector extensions",
        r'variant="no vector extensions',
        r"\bflags\s*: fpu (?!.*\bavx).* lahf_lm\b",
    ),
    "partial-offload": (
        r"\b(?P<share>[1-9]\d?)%/\d\d?% CPU/GPU",
        r"\d+ layers \(\s*[1-9]\d* overflowing\)",
    ),
    "experts-on-cpu": (
        r"exps\S* .*buffer type overridd?en to (?:CPU|\w+_Host)",
        r"tensor overrides to CPU are used",
        r"--(?:n-)?cpu-moe\b",
        r"-ncmoe [1-9]",
        r"(?<!\S)-ot \S*(?:exps|ffn)\S*=CPU",
        r"--override-tensor \S*(?:exps|ffn)\S*=CPU",
    ),
    "vision-on-cpu": (r"CLIP graph uses unsupported operators",),
    "has-experts": (r"n_expert = [1-9]",),
    "split-by-design": (
        r"split mode\W+graph",
        r"_Split buffer size",
        r"-sm (?:graph|tensor|attn)\b",
        r"--split-mode\b(?: |=)(?:graph|tensor|attn)\b",
        r"Meta\(\) \w+ buffer size",
        r"buffer type overridd?en to (?:CUDA|ROCm|Vulkan)\d",
    ),
    "vision-splits": (r"graph splits = (?:[2-9]\d|\d{3,6}), nodes",),
    "reload-decided": (r"msg=reloading\b",),
    "unloaded-at-once": (r"runner with zero duration has gone idle",),
    "since-late-2024": (r"new_context_with_model: n_ctx_per_seq =",),
    "partly-on-gpu": (
        r"offloading output layer to CPU",
        rf"layer \d+ is assigned to device CPU but .* assigned to device {_GPU}",
    ),
    "layers-asked": (r"starting llama server.* --n-gpu-layers (?P<layers>[1-9]\d{0,3}) ",),
    "layer-on-cpu": (r"layer \d+ assigned to device CPU",),
    "layer-on-gpu": (rf"layer \d+ assigned to device {_GPU}",),
    "one-gpu-is-short": (r"MiB, need to reduce device memory by",),
    "no-tensors": (r"key-value pairs and 0 tensors from",),
    "failure": (
        r"error loading model",
        r"(?:failed|unable) to load model",
        r"error loading llama server",
        r"process (?:has terminated|no longer running)",
        r"runner has unexpectedly stopped",
        r"failed to (?:create|initialize) (?:the )?(?:llama_)?context\b",
        r"(?:CUDA|ROCm|SYCL) error\b(?::| \d+ at)",
        r"GGML_ASSERT",
        r"command buffer \d+ failed with status",
        r"Segmentation fault",
        r"SIGSEGV",
        r"segfault at",
        r"SIGABRT",
        r"core dumped",
        r"code=dumped",
        r"\bpanic: ",
        r"terminate called after",
        r"exceeds the available context size",
        r"exceeds? context window of",
        r"Cannot truncate prompt with n_keep",
        r"Trying to keep the first \d+ tokens when context",
        r"V cache quantization requires flash_attn",
        r"quantized V cache .*requires (?:Flash Attention|flash_attn)",
        r"no backends are loaded",
        r"no CPU backend found",
        r"llama runner exited, you may not have enough",
        r"failed to (?:allocate|commit) memory for model",
        r"^Error: ",
    ),
    "arm": (r"\baarch64\b", r"\barm64\b", r"Apple M\d", r"library=metal", r"tegra", r"Raspberry"),
}

SIGNS_OF_A_LOG = (
    r"\bllama_\w+: ",
    r"\bllm_load_\w+: ",
    r"\bggml_\w+: ",
    r"\bload_(?:tensors|backend):",
    r"\b(?:print|system|device)_info:",
    r"\w\.go:\d+",
    r"\[GIN\] \d",
    r"\bsrv \w+:",
    r"\bslot \w+: id",
    r"NVSMI LOG",
    r"graph splits = \d",
    r"ROCm System Management Interface",
    r"\| tid=\S+ timestamp=\d",
    r"llama threadpool init",
    r"set bits in CPU mask",
    r"Welcome to KoboldCpp",
    r"CtxLimit:\s*\d",
    r"\bsched_reserve: ",
    r"## SPLIT #\d",
    r"llama runner (?:process|exited)",
    r"llama-server process",
    r"error loading model\b(?::| \w+:)",
    r"model runner has unexpectedly stopped",
    r"(?:CUDA|ROCm) error: ",
)

RETRACTIONS = Patterns()
"""The lines that take back what an earlier one said. They are tried after all the others."""


@RETRACTIONS.on(
    r"retrying without pipeline parallelism",
    r"did not fit, applying backoff",
    r"and retrying once",
    r"retrying with projector CPU offload",
)
def _retries(log: LogState, match: Match) -> None:
    """If the retry fails too, the log says so again."""
    log.run.forget("out-of-vram", "out-of-ram", "out-of-some-memory", "failure")


@RETRACTIONS.on(r"Nvidia GPU detected")
def _next_library_works(log: LogState, match: Match) -> None:
    """Ollama tries each copy of the driver's library that it finds, and WSL often has two."""
    for code in ("driver-library-mismatch", "gpu-not-visible", "start-failed"):
        log.run.forget(*probes(code, "nvidia"))


@RETRACTIONS.on(r"Failed to allocate pinned memory\.$")
def _does_without_pinning(log: LogState, match: Match) -> None:
    """Vulkan's error follows on the next line, and ordinary memory is used instead."""
    log.next_line_handler = _drop_allocation_error


def _drop_allocation_error(log: LogState) -> None:
    if "ErrorOutOf" in log.text:
        log.text = ""


@RETRACTIONS.on(
    r"License Status\s*: Licensed",
    r"License acquired successfully",
    r"vGPU license state: Licensed",
)
def _licensed(log: LogState, match: Match) -> None:
    log.run.forget("vgpu-unlicensed")
    log.note("licensed")
