"""What CUDA, ROCm, Vulkan, Metal, SYCL, their drivers and Ollama say when a GPU fails, by meaning.

A meaning that is a finding's code states that finding. With `probe:` before it, it was said while
looking for GPUs, and is forgotten if one is found after all. With `hint:`, it is also said on
machines that have no GPU, and counts only where something shows that there is one.
"""

_CUDA_INIT = r"failed to initialize (?:CUDA|ROCm|HIP|MUSA):\s*"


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


GPU_MESSAGES: dict[str, tuple[str, ...]] = {
    "driver-library-mismatch": (
        r"Driver/library version mismatch",
        r"NVRM: API mismatch",
        r"NVML_ERROR_LIB_RM_VERSION_MISMATCH",
        r"kernel version \S+ does not match DSO version",
    ),
    "probe:driver-library-mismatch": (
        r"forward compatibility was attempted",
        r"unsupported display driver",
        r"version mismatch between driver and cuda",
        r"CUDA_ERROR_(?:SYSTEM_DRIVER_MISMATCH|COMPAT_NOT_SUPPORTED)",
        *_cuda_codes("803|804"),
        *_nvml_codes("18"),
    ),
    "driver-too-old": (
        r"NVIDIA driver too old",
        r"PTX was compiled with an unsupported",
        r"CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
        r"CUDA error (?:35|222) at",
        r"CUDA error: CUDA driver version is insufficient",
        r"API call is not supported in the installed CUDA driver",
        r"CUDA error: device kernel image is invalid",
        r"unsatisfied condition: cuda>=",
        r"NVIDIA driver on your system is too old",
    ),
    "probe:driver-too-old": (
        r"driver version is insufficient",
        r"AMD driver is too old",
        r"CUDA version \d+ not supported, falling back",
        r"symbol lookup for cu\w+ failed",
        r"undefined symbol: cu(?:Mem|Ctx|Device|Get)\w+",
        r"ggml_vulkan: Error: Vulkan 1\.\d required",
    ),
    "hint:driver-too-old": (
        r"driver is too old or missing",
        r"old CUDA driver detected",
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
    ),
    "probe:gpu-lost": (
        _CUDA_INIT + "unknown error",
        r"unknown error initializing cuda driver",
        r"CUDA unknown error",
        *_cuda_codes("999"),
        *_nvml_codes("15|999"),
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
        r"rocBLAS error: Cannot read .*TensileLibrary",
        r"CUBLAS_STATUS_ARCH_MISMATCH",
        r"requires an architectural feature absent from the device",
        r"ggml was compiled without support for the current GPU",
        r"ggml was not compiled with any CUDA arch",
    ),
    "probe:gpu-unsupported": (
        r"CUDA GPU is too old",
        r"amdgpu (?:\[\d+\] )?(?:\w+ )?is not supported",
        r"amdgpu (?:\[\w+\] )?too old",
        r"AMD GPU too old",
        r"no rocblas support for",
        r"compute capability not in compiled",
        r"filtering device which didn\W+t fully",
        r"does not support 16-bit storage",
        r"Shared memory size too small for matrix",
    ),
    "gpu-not-visible": (
        r"Failed to initialize NVML: (?:Insufficient Perm|GPU access blocked|Driver Not Loaded)",
        r"communicate with the NVIDIA driver",
        r"No devices were found",
        r"was passed but no gpus were found",
        r"(?:loading shared libraries|Failed to load shared library).{0,200}: libcuda\.so",
        r"nvidia-container-cli: initialization error",
        r"NVRM: .*RmInitAdapter failed",
        r"could not select device driver .*gpu",
        r"Could not initialize Tensile host: No devices",
        r"CUDA error (?:3|46|100|802) at",
        r"(?:CUDA|ROCm) error: (?:no \w+-capable device|initialization error)",
        r"(?:CUDA|ROCm) error: .{0,60} busy or unavailable",
    ),
    "probe:gpu-not-visible": (
        r"no (?:CUDA|ROCm|HIP|MUSA)-capable device is",
        _CUDA_INIT + "(?:initialization error|system not yet|OS call failed)",
        _CUDA_INIT + "(?:operation not|named symbol not found)",
        _CUDA_INIT + ".*(?:busy or unavailable|stub library)",
        r"permission problems block access",
        r"permissions not set up properly",
        r"/dev/(?:kfd|dri/\w+|nvidia\S*)\W.{0,40}(?:permission denied|operation not permitted)",
        r"kfd driver not loaded",
        r"no nvidia devices detected",
        r"AMD ROCm reports no devices found",
        r"ggml_vulkan: (?:Error: )?No devices found",
        r"ggml_vulkan: Found 0 Vulkan devices",
        r"ErrorIncompatibleDriver",
        r"No device of requested type",
        r"NVIDIA Driver was not detected",
        r"ggml_metal_init: .*(?:picking default device: \(null\)|failed to create command queue)",
        *_cuda_codes("3|46|100|304|500|801|802"),
        *_nvml_codes("4|9"),
    ),
    "probe:gpu-backend-missing": (
        r"not compiled with GPU offload",
        r"compiled without (?:GPU|CUDA|cuBLAS)\b.*(?:support|no effect)",
        r"no usable GPU found",
        r"no pre-built GPU library found",
        r"no compatible rocm library found",
        r"no suitable rocm found",
        r"unable to verify rocm library",
        r"ROCm shim library not included",
        r"unable to locate gpu dependency libraries",
        r"loading shared libraries: lib(?:cudart|cublas|hipblas|rocblas|ggml-cuda)",
        r"lib(?:cudart|cublas|hipblas|rocblas)\w*\.so\S* cannot open shared object",
    ),
    "hint:gpu-backend-missing": (
        r"failed to load \S*ggml-(?:cuda|hip|vulkan|sycl)",
        r"compatible gpu libraries\W+compatible=\[\]",
        r"Failed to load dynamic library .{0,200}(?:cuda|rocm)",
    ),
    # With an error that no other row knows, all that is sure is that no device could be opened.
    "probe:start-failed": (
        _CUDA_INIT + "(?!out of memory)",
        r"(?:cudart|nvcuda|cuda driver library) init failure: (?!35\b|2\b)",
        r"support for --gpu \w+ was explicitly requested, but",
    ),
    "vgpu-unlicensed": (
        r"License Status\s*: Unlicensed",
        r"gridd.* Failed to (?:acquire|renew)",
        r"gridd.* license (?:not found|expired)",
        r"vGPU license state: Unlicensed",
    ),
    "virtual-gpu": (r"GRID \w+-\d+[QCBA]\b", r"NVIDIA \w+-\d+[QCBA]\b"),
    "gpu-present": (
        r"(?:Nvidia|Radeon) GPU detected",
        r"discovered GPU libraries.*(?:libcuda\.so|nvcuda\.dll|libnvidia-ml|nvml\.dll)",
        r"(?:VGA compatible|3D) controller.*(?:NVIDIA|Radeon RX)",
        r"NVRM version:",
        r"Marketing Name: (?:AMD )?(?:Radeon (?:RX|Pro|AI)|Instinct)",
        r"deviceName = .{0,20}(?:GeForce|Radeon RX|RTX|Tesla)",
        r"amdgpu (?:\[\d+\] \w+ )?\bis supported",
        r"CUDA Compute Capability detected",
        r"detected GPUs\W+count=[1-9]",
        r"updating (?:cuda memory data|rocm free memory)",
    ),
    "probe:discovery": (r"failure during (?:llama-server )?GPU discovery",),
    "gpu-declined": (r"layers\.requested=0\b", r"because num_gpu=0", r"-ngl 0\b"),
    "no-gpu-found": (
        r"no compatible GPUs were",
        r"no GPU detected",
        r"inference compute\W.*library=cpu",
    ),
    "cpu-fallback": (
        r"\b100% CPU (?:\d|Forever|About|Less)",
        r"not enough vram available",
        r"gpu has too little memory to allocate any layers",
        r"insufficient VRAM to load any",
        r"less than 2 GB VRAM available",
    ),
}
