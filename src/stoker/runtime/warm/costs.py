"""What computing and copying a conversation cost, as measured on this launch."""

from dataclasses import dataclass

from stoker.facts.units import GIB, MIB

# Below these, fixed costs hide the rate.
_TELLING_TOKENS = 32
_TELLING_BYTES = 32 * MIB


@dataclass
class Costs:
    token_bytes: float
    fixed_bytes: int = 0
    """Recurrent state, which does not grow with the tokens."""
    token_seconds: float = 0.001
    byte_seconds: float = 1 / GIB

    def size(self, tokens: int) -> int:
        return int(tokens * self.token_bytes) + self.fixed_bytes

    def saving_pays(self, tokens: int, times: float = 1) -> bool:
        return tokens * self.token_seconds > times * self.size(tokens) * self.byte_seconds

    def computed(self, tokens: int, seconds: float) -> None:
        if tokens >= _TELLING_TOKENS:
            self.token_seconds = seconds / tokens

    def copied(self, size: int, seconds: float) -> None:
        """One stall may only double the estimate: too high a one would end all measuring."""
        if size >= _TELLING_BYTES:
            self.byte_seconds = min((self.byte_seconds + seconds / size) / 2, 2 * self.byte_seconds)
