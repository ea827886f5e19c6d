"""Which of llama.cpp's back ends can drive which GPU."""

from stoker.engine.info import Device, Engine
from stoker.hardware import Gpu, Hardware

# Vendors and their back ends, each best first.
BACKENDS_FOR_VENDOR = {
    "nvidia": ("CUDA", "Vulkan"),
    "apple": ("Metal",),
    "amd": ("ROCm", "Vulkan"),
    "intel": ("SYCL", "Vulkan"),
}
GPU_BACKENDS = frozenset(name for names in BACKENDS_FOR_VENDOR.values() for name in names)
# Found in a device's id or name. Vulkan serves every vendor, so there only the name tells.
_VENDOR_WORDS = {
    "nvidia": ("cuda", "nvidia", "geforce", "quadro", "tesla"),
    "amd": ("rocm", "amd", "radeon"),
    "intel": ("sycl", "intel"),
    "apple": ("mtl", "metal", "apple"),
}


def best_gpu(machine: Hardware) -> Gpu | None:
    """Returns the GPU that is most worth getting an engine for."""
    discrete = (gpu for gpu in machine.gpus if not gpu.integrated)
    return min(discrete, key=lambda gpu: list(BACKENDS_FOR_VENDOR).index(gpu.vendor), default=None)


def has_no_driver(gpu: Gpu) -> bool:
    return gpu.vendor == "nvidia" and gpu.driver_cuda is None


def can_use(engine: Engine, gpu: Gpu) -> bool:
    return any(vendor_of(device) in (gpu.vendor, None) for device in engine.devices)


def vendor_of(device: Device) -> str | None:
    text = f"{device.id} {device.name}".lower()
    return next((v for v, words in _VENDOR_WORDS.items() if any(w in text for w in words)), None)
