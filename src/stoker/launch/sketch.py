"""Plans a model whose files are not here, from its header or from a sketch of its shape."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from stoker.engine.info import Engine
from stoker.gguf.header import ModelFacts, ModelKind, Scalar
from stoker.launch.architectures import Hparams
from stoker.launch.config import ModelConfig
from stoker.launch.plan import LaunchFacts, LaunchPlan, Machine
from stoker.launch.planner import plan_launch
from stoker.launch.sources import resolve
from stoker.models.model import Model

_MAIN_TYPE = re.compile(r"Q\d_[K0]|MXFP4")


@dataclass(frozen=True)
class Sketch:
    """What a config or a table says of a model, which is enough to guess its tensors' sizes."""

    architecture: str
    kind: ModelKind
    hparams: Mapping[str, Scalar | tuple[Scalar, ...]]
    vocabulary: int
    is_tied: bool
    """Whether the token embeddings are the output matrix too."""
    quantization: str
    size: int
    bits: float
    """For each weight of the embeddings and the experts. The other tensors share what is left."""

    def facts(self) -> ModelFacts:
        shape = Hparams(self.architecture, self.hparams)
        row = int(shape.width * self.bits / 8)
        tensors = {"token_embd.weight": min(self.vocabulary * row, self.size)}
        if self.kind == "generation" and not self.is_tied:
            tensors["output.weight"] = min(self.vocabulary * row, self.size // 2)
        block = max(self.size - sum(tensors.values()), 0) // (shape.blocks or 1)
        rows = 3 * shape.number("expert_count") * shape.number("expert_feed_forward_length")
        experts = min(rows * row, block)
        for index in range(shape.blocks):
            tensors[f"blk.{index}.ffn_up_exps.weight"] = experts
            tensors[f"blk.{index}.attn_qkv.weight"] = block - experts
        main_type = _MAIN_TYPE.search(self.quantization)
        return ModelFacts(
            self.architecture,
            self.kind,
            shape.number("context_length"),
            int(self.size * 8 / self.bits),
            self.quantization,
            None,
            self.hparams,
            tensors,
            dict.fromkeys(tensors, main_type[0] if main_type else "F16"),
            vocabulary=self.vocabulary,
            merges=self.vocabulary,
        )


def absent_model(name: str, *, has_projector: bool = False) -> Model:
    projector = Path("mmproj.gguf") if has_projector else None
    return Model(name, (Path("model.gguf"),), projector, "store", "", 0, 0)


def plan_absent(
    name: str,
    facts: ModelFacts,
    projector: ModelFacts | None,
    server: ModelConfig,
    engine: Engine,
    machine: Machine,
) -> LaunchPlan:
    """Plans the memory and the context. The paths in the plan's command are placeholders."""
    model = absent_model(name, has_projector=projector is not None)
    launch = LaunchFacts(model, facts, engine, machine, projector)
    return plan_launch(resolve(server, model), launch)


def fits(plan: LaunchPlan) -> bool:
    """Returns False for a plan that was made only because the load guard is off."""
    return all(note.code != "does-not-fit" for note in plan.notes)
