"""From a preset and facts to options, variables and notes, by the rules of Loki's planner."""

from stoker.plan.preset.loading import LOAD_REFUSED
from stoker.plan.preset.planner import plan
from stoker.plan.preset.sampling import request_defaults
from stoker.plan.preset.shape import shape_of
from stoker.plan.preset.words import split_words, with_options

__all__ = ["LOAD_REFUSED", "plan", "request_defaults", "shape_of", "split_words", "with_options"]
