"""How long a working engine may take over one batch, during which it shows no progress."""

from stoker.launch.plan import LaunchPlan

# One core without SIMD does about this many operations a second.
_SLOWEST_FLOPS = 1e9
# Throttling, other programs, and threads that wait for each other can all slow a machine.
_WORST_SLOWDOWN = 50


def longest_batch(planned: LaunchPlan, prefill_rate: float | None) -> float:
    """In seconds, for a full batch at the end of a full context. It errs far on the long side."""
    facts = planned.facts
    layers, width = (facts.hparams.get(name, 0) for name in ("block_count", "embedding_length"))
    attention = layers * width if isinstance(layers, int) and isinstance(width, int) else 0
    token_flops = 2 * facts.parameters + 4 * attention * planned.context
    tokens = min(planned.config.batch, planned.context)
    seen_flops = 2 * facts.parameters * (prefill_rate or 0)
    return tokens * token_flops / max(_SLOWEST_FLOPS, seen_flops / _WORST_SLOWDOWN)
