"""Which layers go to which GPU or RPC worker, within each device's budget."""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

from stoker.engine.info import RAM, Engine
from stoker.errors import InputError
from stoker.launch.config import ModelConfig
from stoker.launch.memory import DeviceUse, Estimate, MemoryUse, Placement, is_remote
from stoker.launch.plan import GpuMemory, Machine
from stoker.notes import Note
from stoker.units import GIB, MIB

_C = ModelConfig
_NAME_GPUS = (_C.devices, _C.tensor_split, _C.split_mode, _C.main_gpu, _C.tensor_overrides)
# Left free for the desktop, and for what the estimate misses.
_RAM_MARGIN_SHARE = 0.05
_RAM_MARGIN_RANGE = (128 * MIB, 2 * GIB)
_CARD_MARGIN = 512 * MIB
UNAUTHENTICATED = Note(
    "rpc-unauthenticated",
    "llama.cpp's RPC protocol has no authentication and no encryption: whoever reaches a worker "
    "can take over its machine, and the network sees what is computed. Use a private network.",
    "warning",
)
_ADDRESS = re.compile(r"[\w.-]{1,253}:([0-9]{1,5})", re.ASCII)


@dataclass(frozen=True)
class Budget:
    """How much of each device's memory models may take."""

    capacity: Mapping[str, int]
    """RAM first, then each card."""
    in_ram: frozenset[str] = frozenset()
    """Cards whose memory is the system's own."""

    @classmethod
    def of(cls, machine: Machine, margins_mib: Sequence[float] = ()) -> "Budget":
        """The margins are as in --fit-target: one for all GPUs, or one for each."""
        margins = [int(margin * MIB) for margin in margins_mib]
        least, most = _RAM_MARGIN_RANGE
        margin = min(max(int(machine.ram_total * _RAM_MARGIN_SHARE), least), most)
        ram = max(min(machine.ram_free, machine.ram_total) - margin, 0)
        capacity = {RAM: ram if machine.ram_limit is None else min(ram, machine.ram_limit)}
        each = [*margins] * len(machine.gpus) if len(margins) == 1 else [*margins]
        each += [_CARD_MARGIN] * len(machine.gpus)
        capacity |= {c.id: _room(c, m) for c, m in zip(machine.gpus, each, strict=False)}
        return cls(capacity, frozenset(card.id for card in machine.gpus if card.shares_ram))

    def devices(self, uses: Mapping[str, MemoryUse]) -> tuple[DeviceUse, ...]:
        """What a card holds of the system's memory counts as RAM."""
        ram = sum((uses[name] for name in uses if name in self.in_ram), uses[RAM])
        return tuple(
            DeviceUse(name, capacity, ram if name == RAM else uses.get(name, MemoryUse()))
            for name, capacity in self.capacity.items()
            if name not in self.in_ram
        )

    def shortages(self, uses: Mapping[str, MemoryUse]) -> list[DeviceUse]:
        shared = [DeviceUse(n, self.capacity[n], uses[n]) for n in uses if n in self.in_ram]
        return [d for d in (*self.devices(uses), *shared) if d.use.total > d.capacity]


def _room(card: GpuMemory, margin: int) -> int:
    return max(min(card.free, card.total) - margin, 0)


def checked_workers(config: ModelConfig, engine: Engine) -> tuple[str, ...]:
    addresses = config.workers
    if config.has(_C.workers) and "RPC" not in engine.backends:
        raise InputError(
            f"The engine {engine.name!r} cannot use --rpc. "
            "`stoker engine build` makes one that can."
        )
    for address in addresses:
        if not ((match := _ADDRESS.fullmatch(address)) and 0 < int(match[1]) < 2**16):
            raise InputError(
                f"--rpc has {address[:80]!r}. Write HOST:PORT, with a name or an IPv4 address."
            )
        if addresses.count(address) > 1:
            raise InputError(f"--rpc names {address} twice. Name each worker once.")
    return addresses


def allowed_gpus(config: ModelConfig, cards: Sequence[GpuMemory]) -> tuple[str, ...]:
    """Returns the GPUs in the engine's order. As there, a spare one counts only if named."""
    known = [card.id for card in cards]
    gpus = config.devices or tuple(card.id for card in cards if not card.is_spare)
    if gpus == ("none",):
        return ()
    if unknown := [name for name in gpus if name not in known]:
        listed = f"Name one of {', '.join(known)}" if known else "It finds no GPU: remove the flag"
        raise InputError(f"--device names {unknown[0]}, which the engine lacks. {listed}.")
    if config.split_mode == "none":
        return gpus[config.main_gpu : config.main_gpu + 1] if config.main_gpu >= 0 else ()
    return tuple(dict.fromkeys(gpus))


class Placer:
    """Finds where a model's layers go, within what the user has fixed."""

    def __init__(
        self, config: ModelConfig, estimate: Estimate, budget: Budget, gpus: tuple[str, ...]
    ) -> None:
        self._config, self._estimate, self._budget = config, estimate, budget
        self._picks_gpus = config.supports(_C.devices) and not config.has(*_NAME_GPUS)
        self._has_workers = any(map(is_remote, gpus))
        layers, total = config.gpu_layers, estimate.layers
        is_counted = (
            isinstance(layers, int) and layers >= 0 and not config.is_automatic(_C.gpu_layers)
        )
        shares = (*config.tensor_split, *(0.0,) * len(gpus))[: len(gpus)]
        self._fixed_shares = shares if any(shares) else None
        self.asked = Placement(
            gpus,
            self._fixed_shares or (1.0,) * len(gpus),
            min(int(layers), total) if is_counted else total,
            total - 1 if config.all_experts_on_cpu else config.cpu_experts,
            max(config.cpu_feed_forward, 0),
        )

    def place(self) -> Placement:
        """Returns the most on GPUs that their budgets allow, or the least that the user does."""
        if not self.asked.gpus:
            return self.asked
        for gpus in self._gpu_sets():
            if whole := self._fitting(replace(self.asked, gpus=gpus)):
                return whole
        steps = self._retreat()
        first = bisect_left(steps, True, key=lambda step: bool(self._fitting(step)))
        if first < len(steps):
            return self._spread(steps[first])
        may_leave = self._config.is_automatic(_C.gpu_layers) or not self.asked.layers
        if (
            may_leave
            and self._config.is_automatic(_C.devices)
            and self._config.supports(_C.devices)
        ):
            return Placement()
        return self._spread(steps[-1] if steps else self.asked)

    def _gpu_sets(self) -> list[tuple[str, ...]]:
        """The fewest and largest GPUs come first: a split model runs at the pace of each."""
        gpus = self.asked.gpus
        if self._has_workers or not self._picks_gpus:  # Who names workers means them to be used.
            return [gpus]
        ranked = sorted(gpus, key=lambda gpu: -self._budget.capacity[gpu])
        return [tuple(g for g in gpus if g in ranked[: n + 1]) for n in range(len(gpus))]

    def _retreat(self) -> list[Placement]:
        """Returns placements with less and less on the GPUs: experts go first, then layers."""
        config, steps = self._config, [self.asked]
        is_layered = config.split_mode in ("layer", "none")
        may_choose = config.is_automatic(_C.cpu_experts) and not config.all_experts_on_cpu
        # Experts here, for a layer on a worker, would cross the network twice in each layer.
        if is_layered and may_choose and config.supports(_C.cpu_experts) and not self._has_workers:
            sizes = enumerate(self._estimate.weights.experts)
            steps += [replace(self.asked, cpu_experts=i + 1) for i, size in sizes if size]
        if config.is_automatic(_C.gpu_layers):
            fewer = range(self.asked.layers - 1, 0, -1)
            steps += [replace(steps[-1], layers=layers) for layers in fewer]
        return steps[1:]

    def _spread(self, placement: Placement) -> Placement:
        """Splits layers in proportion to the GPUs' room, or else fills them from the last."""
        if self._fixed_shares:
            return placement
        total = self._estimate.layers
        room = tuple(float(self._budget.capacity[gpu] or 1) for gpu in placement.gpus)
        spans = replace(placement, shares=room).spans(total)
        even = self._with_counts(placement, list(map(len, spans)))
        if len(room) == 1 or self._fits(even):
            return even
        counts, left = [0] * len(room), range(total - placement.layers, total)
        for index in range(len(room) - 1, 0, -1):
            counts[index] = self._most_layers(placement, index, left)
            left = left[: len(left) - counts[index]]
        return self._with_counts(placement, [len(left), *counts[1:]])

    def _most_layers(self, placement: Placement, index: int, left: range) -> int:
        def overflows(count: int) -> bool:
            return not self._holds(placement, index, left[-count:])

        return bisect_left(range(1, len(left) + 1), True, key=overflows)

    def _with_counts(self, placement: Placement, counts: list[int]) -> Placement:
        """A GPU that gets no layer is better left alone."""
        if not self._picks_gpus or not any(counts):
            return replace(placement, shares=tuple(counts))
        gpus = tuple(compress(placement.gpus, counts))
        return replace(placement, gpus=gpus, shares=tuple(filter(None, counts)))

    def _fits(self, placement: Placement) -> bool:
        spans = enumerate(placement.spans(self._estimate.layers))
        return all(self._holds(placement, index, span) for index, span in spans)

    def _holds(self, placement: Placement, index: int, span: range) -> bool:
        use = self._estimate.on_gpu(placement, index, span)
        return use.total <= self._budget.capacity[placement.gpus[index]]

    def _might_fit(self, placement: Placement) -> bool:
        """Tests quickly whether the GPUs would do if they were one."""
        total = self._estimate.layers
        use = self._estimate.on_gpu(placement, 0, range(total - placement.layers, total))
        return use.weights + use.kv <= sum(self._budget.capacity[gpu] for gpu in placement.gpus)

    def _fitting(self, placement: Placement) -> Placement | None:
        spread = self._spread(placement) if self._might_fit(placement) else None
        return spread if spread and self._fits(spread) else None


def with_placement(
    config: ModelConfig, placement: Placement, layers: int, cards: Sequence[GpuMemory]
) -> ModelConfig:
    """Spells the placement out in full, so that the engine runs this plan and not its own."""
    workers = config.choice(_C.workers)
    if workers and config.workers:
        config = config.put(replace(workers, value=config.workers))
    else:
        config = config.without(_C.workers)
    config = config.choose(_C.engine_fits, "off", "stoker has planned the memory")
    if not placement.gpus:
        if config.is_automatic(_C.gpu_layers):
            config = config.without(_C.gpu_layers)
        return config.choose(_C.devices, ("none",), "no GPU is used") if cards else config
    share = "all" if placement.layers >= layers else f"{placement.layers} of {layers}"
    config = config.choose(_C.gpu_layers, placement.layers, f"{share} layers fit")
    if placement.cpu_experts and not config.all_experts_on_cpu:
        reason = "experts leave the GPU before whole layers do"
        config = config.choose(_C.cpu_experts, placement.cpu_experts, reason)
    if len(placement.gpus) < len(cards) and config.split_mode != "none":
        config = config.choose(_C.devices, placement.gpus, "no other card would help")
    if len(placement.gpus) > 1 and placement.layers:
        config = config.choose(_C.tensor_split, placement.shares, "the layers on each card")
    return config
