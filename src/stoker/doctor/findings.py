"""What the doctor concludes, from a log, from the machine or from a running model.

`ADVICE` has the words for each cause that the rules can find.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Severity = Literal["fault", "warning", "info"]
Verdict = Literal["fault", "warning", "healthy", "inconclusive", "not-a-log"]

_MOST_QUOTES = 4
ON_CPU = "The CPU does the GPU's work, usually 5 to 40 times more slowly, or the load fails."
_NO_RUN = "The model does not run."
_ANOTHER_ENGINE = (
    "`stoker engine install` downloads an engine that suits this machine, and "
    "`stoker engine build` compiles one."
)

# Each can bring about those after it.
GPU_FAILURES = (
    *("driver-library-mismatch", "driver-too-old", "gpu-lost", "gpu-unsupported"),
    *("gpu-not-visible", "gpu-backend-missing"),
)
VERSION_MISMATCHES = ("unknown-architecture", "engine-too-old", "model-too-old")
FATAL = (
    *GPU_FAILURES,
    *VERSION_MISMATCHES,
    *("port-in-use", "illegal-instruction", "corrupt-model", "out-of-vram", "out-of-ram"),
)


@dataclass(frozen=True)
class Evidence:
    file: str
    """The log's name or, in a check of the machine, what was asked."""
    line: int
    """Lines count from 1. It is 0 where the source has no lines."""
    text: str


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    summary: str
    """The cause, in plain words."""
    evidence: tuple[Evidence, ...]
    fix: str
    cost: str = ""
    symptoms: tuple["Finding", ...] = ()
    """What follows from this cause, and goes away with it."""


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    summary: str
    """The verdict as a sentence."""
    findings: tuple[Finding, ...]
    facts: dict[str, str] = field(default_factory=dict)
    """What is known of the last run, ready to show, by label."""
    unexplained: tuple[Evidence, ...] = ()
    """Failures that no finding accounts for."""
    collect: tuple[str, ...] = ()
    """What would settle the questions that the evidence leaves open."""


@dataclass(frozen=True)
class Change:
    fact: str
    before: str
    after: str
    """This and `before` are empty where the log does not say."""
    explains: bool = False


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    """The verdict and the findings are the second run's. New findings come first."""
    summary: str
    changes: tuple[Change, ...]
    findings: tuple[Finding, ...]


class Advice(NamedTuple):
    cause: str
    cost: str
    fix: str
    """It holds for any program that runs llama.cpp."""
    own_fix: str = ""
    """The fix where that program is stoker."""
    details: tuple[str, ...] = ()
    """Templates for the summary, which gets the first whose fields the log gives."""


# In the order in which they are reported: what stops a model, then what slows it, worst first.
ADVICE = {
    "port-in-use": Advice(
        "The server cannot bind its port.",
        "It does not start, and clients reach whatever holds the port.",
        "Stop the program that has the port, often another copy of the server or its tray icon "
        "(`ss -ltnp`; on Windows, `netstat -ano`), or choose another. If the port is free, check "
        "that the address is this machine's and the port is not reserved.",
        own_fix="Stop that program, or choose another address with --port or STOKER_HOST.",
        details=("It asked for {address}.",),
    ),
    "illegal-instruction": Advice(
        "The build uses an instruction that this CPU lacks, such as AVX2 or AVX-512.",
        "The engine crashes.",
        "Use a build for an older CPU, or compile it on this machine. In a virtual machine, pass "
        "the host's CPU type through.",
        own_fix=_ANOTHER_ENGINE,
    ),
    "corrupt-model": Advice(
        "The model's file is cut short, damaged or not a GGUF model.",
        _NO_RUN,
        "Delete it and download it again, then compare its size and checksum with the source's.",
    ),
    "unknown-architecture": Advice(
        "This version of the engine does not know the model's architecture, tokenizer or "
        "projector.",
        _NO_RUN,
        "Use a version that does: usually a newer one, but an older one if support was removed. "
        "The file is not damaged.",
        own_fix="`stoker engine install` downloads the newest engine.",
        details=("It is {name}.",),
    ),
    "engine-too-old": Advice(
        "The engine is older than the model's file.",
        _NO_RUN,
        "Upgrade the engine, or the program that bundles it. If the newest fails too, the file was "
        "made for a fork of llama.cpp: choose another quantisation, such as Q4_K_M.",
        own_fix="`stoker engine install` downloads the newest engine. If that fails too, the file "
        "was made for a fork of llama.cpp: pull another quantisation, such as Q4_K_M.",
        details=(
            "It does not know the tensor type {type}.",
            "It does not know GGUF version {version}.",
        ),
    ),
    "model-too-old": Advice(
        "The model's file is in a format that the engine no longer reads.",
        _NO_RUN,
        "Download a newer GGUF of the model. Q4_0 has replaced Q4_0_4_4, Q4_0_4_8 and Q4_0_8_8.",
        details=("It has tensors of type {type}.",),
    ),
    "driver-library-mismatch": Advice(
        "The GPU driver's kernel module and its libraries are of different versions, as after an "
        "update.",
        ON_CPU,
        "Reboot. If that does not help, reinstall the driver. In a container, take CUDA's `compat` "
        "folder off the library path.",
    ),
    "driver-too-old": Advice(
        "The GPU driver is older than this build needs.",
        ON_CPU,
        "Upgrade the driver, or use a build made for the CUDA version that `nvidia-smi` shows.",
        own_fix=f"Upgrade the NVIDIA driver, or change the engine. {_ANOTHER_ENGINE}",
    ),
    "gpu-lost": Advice(
        "The GPU has stopped answering, as after a suspend or when a container loses access.",
        ON_CPU,
        "Restart the container, if there is one. After a suspend, run `sudo rmmod nvidia_uvm && "
        "sudo modprobe nvidia_uvm`, or reboot. If it recurs, look for the GPU in `dmesg`.",
    ),
    "gpu-unsupported": Advice(
        "The GPU is seen, but this build has no kernels for it.",
        ON_CPU,
        "Use a build that includes this card's architecture (CMAKE_CUDA_ARCHITECTURES, "
        "GPU_TARGETS), or a Vulkan build. For AMD, HSA_OVERRIDE_GFX_VERSION can name a relative.",
        own_fix=_ANOTHER_ENGINE,
    ),
    "gpu-not-visible": Advice(
        "The process finds no GPU, or may not open it.",
        ON_CPU,
        "Check that `nvidia-smi` or `rocminfo` works for the server's user, who may need the "
        "groups `render` and `video`, and that no *_VISIBLE_DEVICES hides the card. A container "
        "needs `--gpus all`, or `--device /dev/kfd --device /dev/dri`.",
    ),
    "gpu-backend-missing": Advice(
        "This build or installation has no GPU back end that it can load.",
        ON_CPU,
        "Install the GPU edition with all its libraries, or rebuild with -DGGML_CUDA=ON, "
        "-DGGML_HIP=ON or -DGGML_VULKAN=ON.",
        own_fix=_ANOTHER_ENGINE,
    ),
    "out-of-vram": Advice(
        "The GPU ran out of memory, and no retry succeeded.",
        "The model does not load, or stops in the middle of a request.",
        "Lower the context or the batch size, offload fewer layers, or close what else uses it.",
        details=("It was asked for {size}.",),
    ),
    "out-of-ram": Advice(
        "The model and its cache do not fit in system memory.",
        "The load fails, or the system kills the engine.",
        "Lower the context, or choose a smaller model or quantisation. A container, WSL or a "
        "virtual machine may have a limit of its own to raise.",
        details=("It needs {size}.",),
    ),
    "vgpu-unlicensed": Advice(
        "This virtual GPU has no licence, so its driver slows it down.",
        "It runs well for about 20 minutes after boot, and then many times more slowly.",
        "Give the guest a client token, restart nvidia-gridd, and check `nvidia-smi -q` for "
        '"Licensed".',
    ),
    "wrong-gpu": Advice(
        "An integrated or weak GPU is used although there is a better card.",
        "Often 5 to 10 times slower than the card.",
        "Name the card: --device for llama.cpp, GGML_VK_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES. "
        "For Ollama with an NVIDIA card, set OLLAMA_VULKAN=0 or OLLAMA_LLM_LIBRARY.",
    ),
    "gpu-throttled": Advice(
        "A thermal or power limit holds the GPU back.",
        "Speed falls with the clock, prompts first.",
        "Check the cooling, the power cables and, on a laptop, the charger and the power profile. "
        "`nvidia-smi -q -d TEMPERATURE,POWER` shows the limits.",
    ),
    "cpu-no-simd": Advice(
        "The CPU, or the CPU back end in use, has no vector extensions such as AVX.",
        "Work on the CPU is several times slower, and older Ollama turns the GPU off as well.",
        "In a virtual machine, pass the host's CPU type through. If the CPU has AVX, reinstall so "
        "that the ggml-cpu libraries are found, or rebuild with -DGGML_NATIVE=ON.",
        own_fix="`stoker engine use embedded` chooses the engine that comes with stoker, and "
        "`stoker engine build` compiles one for this machine.",
    ),
    "cpu-oversubscribed": Advice(
        "More threads run than there are cores to run them.",
        "Threads spin while they wait for each other, which can be tens of times slower.",
        "Set --threads, or Ollama's num_thread, to the physical cores that the process may use.",
        own_fix="Leave out --threads (LLAMA_ARG_THREADS, THREADS, num_thread), and stoker starts "
        "one for each core that it may use.",
    ),
    "partial-offload": Advice(
        "Part of the model is on the GPU and the rest on the CPU.",
        "Every token waits for the CPU's part: a tenth of the layers there can halve the speed.",
        "Lower the context or the number of parallel requests, free GPU memory, or use a smaller "
        "quantisation. If there is room, raise -ngl or num_gpu.",
        details=("The CPU has {share}% of it.",),
    ),
    "flash-attention-unavailable": Advice(
        "Flash attention was wanted, or left on auto, and could not be used.",
        "Long contexts are slower and need more memory, and the V cache cannot be quantised.",
        "Keep the KV cache on the GPU, with K and V of one type. If the GPU or the model has no "
        "support, plan for an f16 cache, with a smaller context.",
    ),
    "graph-splits": Advice(
        "Work passes between GPU and CPU many times for every token.",
        "Often several times slower, although the layers are said to be on the GPU.",
        "The GPU lacks an operation, most often flash attention for this build or cache type. Turn "
        "it off (-fa off, OLLAMA_FLASH_ATTENTION=0), use an f16 cache on the GPU, or change the "
        "build. GGML_SCHED_DEBUG=2 names the operation.",
    ),
    "prompt-truncated": Advice(
        "The prompt was cut to fit the context.",
        "The model answers without part of what it was sent, and the client is not told.",
        "Raise the context (num_ctx, OLLAMA_CONTEXT_LENGTH or -c), or send less.",
        details=("It had {tokens} tokens, and {limit} fit.", "The context is {limit} tokens."),
    ),
    "prompt-cache-miss": Advice(
        "A prompt that was already processed is processed again from the start.",
        "Each turn waits for the whole conversation, not just for its new part.",
        "Keep the start of the prompt the same between turns: no time stamps, no edits to earlier "
        "messages. For sliding-window and recurrent models, try --swa-full or "
        "more --ctx-checkpoints.",
    ),
    "model-reloading": Advice(
        "The model is loaded again and again.",
        "Each time, a request waits for the load and loses its cached prompt.",
        "Raise the keep-alive, and send the same options (num_ctx above all) from every client. If "
        "models take turns, make room for both.",
    ),
    "slow-load": Advice(
        "Loading the model takes very long, or times out.",
        "The first request waits for minutes, or fails.",
        "Keep the model on a local SSD, try it without mmap, and check that the machine is not "
        "swapping. OLLAMA_LOAD_TIMEOUT and the client's timeout allow more time.",
    ),
}


def finding(
    code: str, evidence: Iterable[Evidence], detail: str = "", severity: Severity = "fault"
) -> Finding:
    """Makes the finding for a cause in ADVICE. `detail` is added to its summary."""
    advice, quotes = ADVICE[code], list(dict.fromkeys(evidence))[:_MOST_QUOTES]
    quotes.sort(key=lambda quote: (quote.file, quote.line))
    summary = f"{advice.cause} {detail}".strip()
    return Finding(code, severity, summary, tuple(quotes), advice.fix, advice.cost)


def symptom(code: str, summary: str, evidence: Iterable[Evidence]) -> Finding:
    """Makes a finding for an effect that is never a cause."""
    return Finding(code, "info", summary, tuple(evidence)[:_MOST_QUOTES], "")
