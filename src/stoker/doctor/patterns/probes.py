"""What is said while looking for GPUs, by whose GPUs and by the finding that it points to.

It is forgotten if a GPU is found after all. Ollama looks for every maker's cards on every machine.
"""

_CUDA_INIT = r"failed to initialize (?:CUDA|MUSA):\s*"
_ROCM_INIT = r"failed to initialize (?:ROCm|HIP):\s*"
_NO_ACCESS = (
    "(?:initialization error|system not yet|OS call failed|operation not|named symbol not found"
    "|.*(?:busy or unavailable|stub library))"
)
_DENIED = r"\W.{0,40}(?:permission denied|operation not permitted)"
_FILTERED = r"filtering device which didn\W+t fully"


def cuda_codes(codes: str) -> tuple[str, ...]:
    return (
        rf"(?:cudart|nvcuda|cuda driver library) init failure: (?:{codes})\b",
        rf"(?:cuInit|cudaSetDevice|cuDeviceGetCount) err: (?:{codes})\b",
        rf"(?:cuInit|cuDeviceGetCount) failed: (?:{codes})\b",
    )


def _nvml_codes(codes: str) -> tuple[str, ...]:
    return (
        rf"nvml vram init failure: (?:{codes})\b",
        rf"nvmlInit_v2 (?:err|failed): (?:{codes})\b",
    )


# `start-failed` is an error that no other row knows: all that is sure is that no device was opened.
_PROBES: dict[str, dict[str, tuple[str, ...]]] = {
    "nvidia": {
        "driver-library-mismatch": (
            r"forward compatibility was attempted",
            r"unsupported display driver",
            r"version mismatch between driver and cuda",
            r"CUDA_ERROR_(?:SYSTEM_DRIVER_MISMATCH|COMPAT_NOT_SUPPORTED)",
            *cuda_codes("803|804"),
            *_nvml_codes("18"),
        ),
        "driver-too-old": (
            r"driver version is insufficient",
            r"CUDA version \d+ not supported, falling back",
            r"symbol lookup for cu\w+ failed",
            r"undefined symbol: cu(?:Mem|Ctx|Device|Get)\w+",
        ),
        "gpu-lost": (
            _CUDA_INIT + "unknown error",
            r"unknown error initializing cuda driver",
            r"CUDA unknown error",
            *cuda_codes("999"),
            *_nvml_codes("15|999"),
        ),
        "gpu-unsupported": (r"CUDA GPU is too old", r"compute capability not in compiled"),
        "gpu-not-visible": (
            r"no (?:CUDA|MUSA)-capable device is",
            _CUDA_INIT + _NO_ACCESS,
            r"/dev/(?:nvidia\S*)" + _DENIED,
            _FILTERED + ".* library=CUDA",
            r"no CUDA devices found",
            r"found 0 CUDA devices",
            r"no nvidia devices detected",
            r"NVIDIA Driver was not detected",
            *cuda_codes("3|46|100|304|500|801|802"),
            *_nvml_codes("4|9"),
        ),
        "gpu-backend-missing": (
            r"\b(?:cudart|cublas)64_\d+\.dll was not found",
            r"loading shared libraries: lib(?:cudart|cublas|ggml-cuda)",
            r"lib(?:cudart|cublas)\w*\.so\S* cannot open shared object",
        ),
        "start-failed": (
            _CUDA_INIT + "(?!out of memory)",
            r"device (?:memory info|compute capability) lookup failure",
            r"(?:cudart|nvcuda|cuda driver library) init failure: (?!35\b|2\b)",
        ),
    },
    "amd": {
        "driver-too-old": (r"AMD driver is too old",),
        "gpu-lost": (_ROCM_INIT + "unknown error",),
        "gpu-unsupported": (
            r"amdgpu (?:\[\d+\] )?(?:\w+ )?is not supported",
            r"amdgpu (?:\[\w+\] )?too old",
            r"AMD GPU too old",
            r"no rocblas support for",
            _FILTERED + "(?!.*library=(?:CUDA|Vulkan))",
        ),
        "gpu-not-visible": (
            r"no (?:ROCm|HIP)-capable device is",
            _ROCM_INIT + _NO_ACCESS,
            r"permission problems block access",
            r"permissions not set up properly",
            r"/dev/kfd" + _DENIED,
            r"kfd driver not loaded",
            r"no ROCm devices found",
            r"found 0 ROCm devices",
            r"AMD ROCm reports no devices found",
        ),
        "gpu-backend-missing": (
            r"no compatible rocm library found",
            r"no suitable rocm found",
            r"unable to verify rocm library",
            r"failed to lookup supported GFX types",
            r"ROCm shim library not included",
            r"loading shared libraries: lib(?:hipblas|rocblas)",
            r"lib(?:hipblas|rocblas)\w*\.so\S* cannot open shared object",
        ),
        "start-failed": (_ROCM_INIT + "(?!out of memory)",),
    },
    "vulkan": {
        "gpu-not-visible": (
            r"ggml_vulkan: (?:Error: )?No devices found",
            r"ggml_vulkan: Found 0 Vulkan devices",
            r"ErrorIncompatibleDriver",
        ),
    },
    "any": {
        "driver-too-old": (r"ggml_vulkan: Error: Vulkan 1\.\d required",),
        "gpu-unsupported": (
            r"does not support 16-bit storage",
            r"Shared memory size too small for matrix",
            r"Unsupported GPU Family: only",
            _FILTERED + ".* library=Vulkan",
        ),
        "gpu-not-visible": (
            r"/dev/dri/\w+" + _DENIED,
            r"no SYCL devices found",
            r"No device of requested type",
            r"ggml_opencl: (?:could find any OpenCL devices|plat?form IDs not available)",
            r"ggml_metal_init: .*(?:default device: \(null\)|failed to create command queue)",
        ),
        "gpu-backend-missing": (
            r"compiled without (?:GPU|CUDA|cuBLAS)\b(?!\. Setting).*(?:support|no effect)",
            r"compiled without support for GPU offload",
            r"prebuilt binary .* with CUDA support is not compatible.* using no GPU",
            r"no pre-built GPU library found",
            r"unable to start runner with compatible gpu",
        ),
        "start-failed": (
            r"support for --gpu \w+ was explicitly requested, but",
            r"Invalid device index \d+ in GGML_VK_VISIBLE_DEVICES",
            r"invalid value for main_gpu: \d+ \(available devices: 0",
            r"handling argument \W+(?:dev|device)\W+ invalid device",
        ),
        # llama.cpp's one warning for a build with no back end and for a back end with no device.
        "nothing-usable": (r"no usable GPU found",),
        # Ollama's runner for the CPU always says it.
        "built-for-cpu": (r"not compiled with GPU offload",),
        "search-failed": (
            r"failure during (?:llama-server )?GPU discovery",
            r"GPU discovery watchdog timed out",
        ),
    },
}
MAKERS = tuple(_PROBES)


def probes(meaning: str, *makers: str) -> list[str]:
    """The names under which a run holds these messages."""
    return [f"probe:{maker}:{meaning}" for maker in makers]


PROBE_MESSAGES = {
    probes(meaning, maker)[0]: patterns
    for maker, messages in _PROBES.items()
    for meaning, patterns in messages.items()
}
