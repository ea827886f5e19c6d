"""How much of each device's memory models may take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stoker.facts.machine import Card, Machine
from stoker.facts.memory import RAM, DeviceUse, Use
from stoker.facts.units import GIB, MIB

# Left free for the desktop, and for what the estimate misses.
_RAM_MARGIN_SHARE = 0.05
_RAM_MARGIN_RANGE = (128 * MIB, 2 * GIB)
_CARD_MARGIN = 512 * MIB


@dataclass(frozen=True)
class Budget:
    capacity: Mapping[str, int]
    """RAM first, then each card."""
    in_ram: frozenset[str] = frozenset()
    """Cards whose memory is the system's own."""

    @classmethod
    def of(cls, machine: Machine, margins: Sequence[int] = ()) -> "Budget":
        """`margins` are as --fit-target: one for all cards, or one for each."""
        least, most = _RAM_MARGIN_RANGE
        margin = min(max(int(machine.ram_total * _RAM_MARGIN_SHARE), least), most)
        ram = max(min(machine.ram_free, machine.ram_total) - margin, 0)
        capacity = {RAM: ram if machine.ram_limit is None else min(ram, machine.ram_limit)}
        each = [*margins] * len(machine.cards) if len(margins) == 1 else [*margins]
        each += [_CARD_MARGIN] * len(machine.cards)
        capacity |= {c.id: _room(c, m) for c, m in zip(machine.cards, each, strict=False)}
        return cls(capacity, frozenset(card.id for card in machine.cards if card.shares_ram))

    def devices(self, uses: Mapping[str, Use]) -> tuple[DeviceUse, ...]:
        """What a card holds of the system's memory counts as RAM."""
        ram = sum((uses[name] for name in uses if name in self.in_ram), uses[RAM])
        return tuple(
            DeviceUse(name, capacity, ram if name == RAM else uses.get(name, Use()))
            for name, capacity in self.capacity.items()
            if name not in self.in_ram
        )

    def shortages(self, uses: Mapping[str, Use]) -> list[DeviceUse]:
        shared = [DeviceUse(n, self.capacity[n], uses[n]) for n in uses if n in self.in_ram]
        return [d for d in (*self.devices(uses), *shared) if d.use.total > d.capacity]


def _room(card: Card, margin: int) -> int:
    return max(min(card.free, card.total) - margin, 0)
