"""generation_config.json: where a reply ends, and the author's sampling defaults."""

from typing import Annotated

import msgspec

from stoker.convert.config import TokenIds
from stoker.convert.tensors import Metadata, prefixed

GENERATION = "generation_config.json"

_Weight = Annotated[float, msgspec.Meta(ge=0, lt=1e38)]


class Generation(TokenIds):
    temperature: _Weight | None = None
    top_k: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = None
    top_p: _Weight | None = None
    min_p: _Weight | None = None
    repetition_penalty: _Weight | None = None

    def sampling_metadata(self) -> Metadata:
        values = {
            "temp": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "penalty_repeat": self.repetition_penalty,
        }
        return prefixed("general.sampling", values)
