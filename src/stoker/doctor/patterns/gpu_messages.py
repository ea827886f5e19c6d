"""What CUDA, ROCm, Vulkan, Metal, SYCL, their drivers and Ollama say when a GPU fails.

GPU_MESSAGES is by meaning. A meaning that is a finding's code states that finding. With `hint:`
before it, machines without a GPU say it too, so it counts only where something shows a GPU.

PROBE_MESSAGES are errors from the search for GPUs, by vendor and by the finding that they point to.
They are forgotten if a GPU is found after all, as Ollama looks for every vendor's everywhere.
"""

_CUDA_INIT = r"failed to initialize (?:CUDA|MUSA):\s*"
_ROCM_INIT = r"failed to initialize (?:ROCm|HIP):\s*"
_NO_ACCESS = (
    "(?:initialization error|system not yet|OS call failed|operation not|named symbol not found"
    "|.*(?:busy or unavailable|stub library))"
)
_DENIED = r"\W.{0,40}(?:permission denied|operation not permitted)"
_FILTERED = r"filtering device which didn\W+t fully"


def _cuda_codes(codes: str) -> tuple[str, ...]:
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
            *_cuda_codes("803|804"),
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
            *_cuda_codes("999"),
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
            *_cuda_codes("3|46|100|304|500|801|802"),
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
VENDORS = tuple(_PROBES)


def probes(meaning: str, *vendors: str) -> list[str]:
    """Returns the keys under which a run holds these vendors' errors of one meaning."""
    return [f"probe:{vendor}:{meaning}" for vendor in vendors]


PROBE_MESSAGES = {
    probes(meaning, vendor)[0]: patterns
    for vendor, messages in _PROBES.items()
    for meaning, patterns in messages.items()
}


GPU_MESSAGES: dict[str, tuple[str, ...]] = {
    "driver-library-mismatch": (
        r"Driver/library version mismatch",
        r"NVRM: API mismatch",
        r"NVML_ERROR_LIB_RM_VERSION_MISMATCH",
        r"kernel version \S+ does not match DSO version",
        r"NVML/RM version mismatch",
    ),
    "driver-too-old": (
        r"NVIDIA driver too old",
        r"PTX was compiled with an unsupported",
        r"CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
        r"CUDA error (?:35|222) at",
        r"a PTX JIT compilation failed",
        r"cudaErrorInsufficientDriver",
        r"CUDA error: CUDA driver version is insufficient",
        r"API call is not supported in the installed CUDA driver",
        r"CUDA error: device kernel image is invalid",
        r"unsatisfied condition: cuda>=",
        r"NVIDIA driver on your system is too old",
        r"CUDA_ERROR_INSUFFICIENT_DRIVER",
    ),
    "hint:driver-too-old": (
        r"driver is too old or missing",
        r"old CUDA driver detected",
        r"make sure to upgrade to the latest amd driver",
        *_cuda_codes("35"),
    ),
    "gpu-lost": (
        r"fallen off the bus",
        r"GPU is lost",
        r"NVML_ERROR_GPU_IS_LOST",
        r"GPU requires reset",
        r"Unable to determine the device handle for",
        r"Failed to initialize NVML: Unknown Error",
        r"failed to get (?:primary )?\bdevice context (?:4|46|100|201|7\d\d|80[01]|999)(?!\d)",
        r"CUDA error\b(?: 999 at \S+|:) unknown error",
        r"NVRM: Xid \S+ (?:79|119|120|154),",
        r"ErrorDeviceLost",
        r"VK_ERROR_DEVICE_LOST",
        r"RESULT_ERROR_DEVICE_LOST",
        r"ggml_vulkan: device lost",
        r"amdgpu.* (?:GPU reset begin|device lost from bus)",
        r"HW Exception by GPU node.*GPU Hang",
        r"ERR! ERR! ERR!",
        r"\[drm\] GPU HANG: ecode",
        r"\[drm\].* declared device \S+ as wedged",
        r"GPU Recovery Action\s*: (?:Reset|Reboot|Drain)",
        r"CS has been (?:cancelled|rejected) because the context is lost",
        r"amdgpu.* ring \S+ timeout, signaled",
        r"uncorrectable ECC error encountered",
        r"(?:nvidia|amdgpu) \S+ Unable to change power state .* device inaccessible",
    ),
    "gpu-unsupported": (
        r"no kernel image is available",
        r"error: invalid device function",
        r"(?:CUDA|hipBLAS) error (?:98|209) at",
        r"has no device code compatible with",
        r"ROCm error: device kernel image is invalid",
        r"hipErrorInvalidDeviceFunction",
        r"hipErrorNoBinaryForGpu",
        r"ROCm error: shared object initialization failed",
        r"error:\s*Cannot read .*TensileLibrary",
        r"CUBLAS_STATUS_ARCH_MISMATCH",
        r"rocBLAS error: (?:Could not load|TensileLibrary).*\bgfx",
        r"HSA_STATUS_ERROR_INVALID_ISA",
        r"cudaErrorNoKernelImageForDevice",
        r"requires an architectural feature absent from the device",
        r"ggml was compiled without support for the current GPU",
        r"ggml was not compiled with any CUDA arch",
        r"ggml was not compiled with support for this arch",
        r"cuBLAS error (?:8|15) at",
        r"NVRM: .*is not supported by (?:open|the NVIDIA)",
    ),
    "hint:gpu-unsupported": (r"removing unsupported or overlapping GPU",),
    "gpu-not-visible": (
        r"Failed to initialize NVML: (?:Insufficient Perm|GPU access blocked|Driver Not Loaded)",
        r"communicate with the NVIDIA driver",
        r"No devices were found",
        r"NVIDIA-SMI couldn\W+t find libnvidia-ml",
        r"ROCk module is NOT loaded",
        r"Unable to open /dev/kfd",
        r"error gathering device information while adding custom device",
        r"was passed but no gpus were found",
        r"(?:loading shared libraries|Failed to load shared library).{0,200}: libcuda\.so",
        r"nvidia-container-cli: initialization error",
        r"NVRM: .*RmInitAdapter failed",
        r"could not select device driver .*gpu",
        r"Could not initialize Tensile host: No devices",
        r"CUDA error (?:3|46|100|802) at",
        r"(?:CUDA|ROCm) error: (?:no \w+-capable device|initialization error)",
        r"(?:CUDA|ROCm) error: .{0,60} busy or unavailable",
        r"unknown or invalid runtime name: nvidia",
        r"modprobe: ERROR: could not insert 'nvidia",
    ),
    "hint:gpu-backend-missing": (
        r"failed to load \S*ggml-(?:cuda|hip|vulkan|sycl)",
        r"compatible gpu libraries\W+compatible=\[\]",
        r"unable to locate gpu dependency libraries",
        r"No GPU backend found",
        r"failed to initialize backend from \S*ggml-(?:cuda|hip|vulkan)",
        r"Failed to load dynamic library .{0,200}(?:cuda|rocm)",
        r"backends/cpu-llama-cpp",
    ),
    "vgpu-unlicensed": (
        r"License Status\s*: Unlicensed",
        r"gridd.* Failed to (?:acquire|renew)",
        r"gridd.* license (?:not found|expired)",
        r"vGPU license state: Unlicensed",
        r"Valid (?:GRID|vGPU) license not found",
        r"Failed to (?:acquire|renew)\S* license from .*(?:nvidia|GRID|Virtual)",
        r"Unable to fetch the client configuration token",
        r"Failed to setup cloud license manager",
    ),
    "gpu-throttled": (
        r"WARN: GPU (?:is throttled|thermal throttling temperature reached), expect performance",
        r"clocks throttling due to (?:thermal|power) violation",
        r"System throttled due to (?:over-current|low voltage|high temperature)",
        r"(?:THERMAL|PROCHOT)_VIOLATION_STATUS: (?:ACTIVE|TRUE)",
        r"Current pressure level: (?:Heavy|Trapping)",
    ),
    "virtual-gpu": (r"GRID \w+-\d+[QCBA]\b", r"NVIDIA \w+-\d+[QCBA]\b"),
    "gpu-listed": (
        r"(?:VGA compatible|3D|Display) controller\b.*?: (?P<gpu>.*(?:NVIDIA|Radeon RX).*)",
        r"Marketing Name: (?P<gpu>(?:AMD )?(?:Radeon (?:RX|Pro|AI)|Instinct).*)",
        r"deviceName = (?P<gpu>.{0,20}(?:GeForce|Radeon RX|RTX|Tesla).*)",
        r"Card Series: (?P<gpu>.*(?:Radeon (?:RX|Pro|AI)|Instinct).*)",
        r"MARKET_NAME: (?P<gpu>.*(?:Radeon (?:RX|Pro|AI)|Instinct).*)",
    ),
    "gpu-present": (
        r"(?:Nvidia|Radeon) GPU detected",
        r"discovered GPU libraries.*(?:libcuda\.so|nvcuda\.dll|libnvidia-ml|nvml\.dll)",
        r"NVRM version:",
        r"VRAM available, loading (?:up to )?[1-9]",
        r"amdgpu (?:\[\d+\] \w+ )?\bis supported",
        r"CUDA Compute Capability detected",
        r"Detected (?:AMD GPU VRAM from|Available GPU Memory: [1-9])",
        r"removing unsupported or overlapping GPU",
        r"verifying (?:if device|GPU) is supported",
        r'msg="gpu memory"(?!.*library=cpu)',
        r"overrode visible devices\W+\w+=\W?(?:\d|GPU)(?<!-\d)",
        r"detected GPUs\W+count=[1-9]",
        r"updating (?:cuda memory data|rocm free memory)",
    ),
    "gpu-configured": (
        r"server config.*(?:(?:CUDA|HIP|ROCR)_VISIBLE_DEVICES:(?:\d\b|GPU-)|GFX_VERSION:\d)",
    ),
    "gpu-declined": (r"\brequested=0\b", r"because num_gpu=0", r"-ngl 0\b", r"-gpu-layers 0\b"),
    "layers-left-open": (r'"model layers"=\d+ requested=-1',),
    "no-gpu-found": (
        r"no compatible GPUs were",
        r"no GPU detected",
        r"GPU support may not (?:be )?\benabled, check",
        r"inference compute\W.*library=cpu",
    ),
    "cpu-fallback": (r"\b100% CPU (?:\d|Forever|About|Less)",),
    "no-room": (
        r"not enough vram available",
        r"gpu has too little memory to allocate any layers(?!.*library=cpu)",
        r"insufficient VRAM to load any",
        r"less than 2 GB VRAM available",
        r"VRAM available, insufficient to load",
        r"Low VRAM detected, disabling GPU",
        r'runner\.inference=(?:cuda|rocm|metal|vulkan)\b.* runner\.vram="0 B"',
    ),
}
