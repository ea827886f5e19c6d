"""What a config drafts with, and how far ahead."""

from stoker.launch.config import ModelConfig, Setting

# For each kind of n-gram, the setting that bounds a draft, or its fixed length.
NGRAM_LENGTHS: dict[str, Setting[int] | int] = {
    "ngram-simple": ModelConfig.ngram_length,
    "ngram-map-k": ModelConfig.ngram_map_length,
    "ngram-map-k4v": ModelConfig.ngram_map4_length,
    "ngram-mod": ModelConfig.ngram_mod_length,
    "ngram-cache": 8,
}


def draft_kinds(config: ModelConfig) -> list[str]:
    if config.draft_model and not config.has(ModelConfig.draft_kinds):
        return ["draft-simple"]
    return [kind for kind in config.draft_kinds if kind != "none"]


def longest_draft(config: ModelConfig) -> int:
    bounds = (NGRAM_LENGTHS.get(kind, ModelConfig.draft_length) for kind in draft_kinds(config))
    return max((max(b if isinstance(b, int) else config.get(b), 1) for b in bounds), default=0)


def has_drafter(config: ModelConfig) -> bool:
    """Whether a head or a second model drafts, which unlike n-grams has to be loaded."""
    return any(kind not in NGRAM_LENGTHS for kind in draft_kinds(config))
