"""Whether a model got the GPU, and the refusal of one that did not when a GPU is required."""

from stoker.engine.startup import Placement
from stoker.errors import StokerError
from stoker.facts.engine import Engine
from stoker.facts.memory import RAM
from stoker.launch.config import ModelConfig
from stoker.launch.plan import LaunchPlan

CPU_FALLBACK = "cpu-fallback"


class GpuRequiredError(StokerError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"A GPU is required (--require-gpu, STOKER_REQUIRE_GPU). {cause}")


def planned_gpus(planned: LaunchPlan) -> list[str]:
    return [device.name for device in planned.devices if device.name != RAM and device.use.weights]


def fell_back(planned: LaunchPlan, placement: Placement) -> bool:
    """Only where the engine's log says where the weights went."""
    return bool(planned_gpus(planned)) and bool(placement.weights) and not placement.gpu_layers


def require_devices(engine: Engine, config: ModelConfig) -> None:
    if not (engine.devices or config.workers):
        raise GpuRequiredError(_no_devices(engine))


def require_planned_gpu(planned: LaunchPlan) -> None:
    if not planned_gpus(planned):
        causes = (note.text for note in planned.notes if note.code == CPU_FALLBACK)
        raise GpuRequiredError(next(causes, _no_devices(planned.engine)))


def _no_devices(engine: Engine) -> str:
    return f"The engine {engine.name} finds none. `stoker doctor` says why."
