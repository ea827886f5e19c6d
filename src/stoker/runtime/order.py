"""A model and a request's terms, reduced to what shapes a launch."""

from dataclasses import dataclass, replace

from stoker.errors import InputError
from stoker.facts.instructions import Instructions, Options
from stoker.facts.launch import Habits, LaunchPlan, Option, Probabilities
from stoker.facts.model import Model
from stoker.facts.options import OPTIONS, range_fault
from stoker.plan.ollama import PRESET_KEYS, wanted_context
from stoker.plan.preset import with_options
from stoker.prompt.renderers import renderer_of
from stoker.runtime.sampling import launch_settings
from stoker.runtime.terms import Terms, Window

# With these values an option leaves the choice open, and many clients send them.
_OPEN = {"num_ctx": 0, "num_batch": 0, "num_thread": 0, "num_gpu": -1, "main_gpu": -1}


@dataclass(frozen=True)
class Order:
    model: Model
    """With the request's options among its parameters, and nothing that only requests use."""
    base: str
    """Equal for two names of the same files, whatever their prompts and sampling settings."""
    variant: str
    """`base` with the request's options, but for its context."""
    context: int
    """The tokens that someone chose for each request, or 0."""
    is_context_requested: bool
    least_context: int
    has_go_template: bool
    probabilities: Probabilities = "none"

    @classmethod
    def of(cls, model: Model, terms: Terms, habits: Habits) -> "Order":
        own, given = _launch_options(model.instructions.parameters), _launch_options(terms.options)
        for name, value in given.items():
            if fault := range_fault(name, value):
                raise InputError(f"The option {fault} Correct it, or leave it out.")
        settings = launch_settings(model.settings)
        base = _key(model, settings, own)
        overridden = {key for name in given for key in PRESET_KEYS.get(name, ())}
        settings = {key: value for key, value in settings.items() if key not in overridden}
        if terms.shifts:
            settings = with_options(settings, [Option("--context-shift")])
        parameters, has_template = {**own, **given}, bool(model.instructions.template)
        launched = Instructions(parameters=parameters, renderer=renderer_of(model.instructions))
        model = replace(model, settings=settings, instructions=launched)
        variant = _key(model, settings, parameters)
        context = wanted_context(model, habits)
        is_requested = "num_ctx" in given
        least, wanted = terms.least_context, terms.probabilities
        return cls(model, base, variant, context, is_requested, least, has_template, wanted)

    def needs_context(self, planned: LaunchPlan) -> int:
        """For one request. Any loaded context serves an automatic one, until it has to grow."""
        if planned.is_context_fixed:
            return planned.request_context
        if self.context:
            return min(self.context, planned.facts.context_length or self.context)
        return min(self.least_context, planned.growth_limit)

    def window(self, planned: LaunchPlan, loaded: int) -> Window:
        """A chosen context is the limit whatever is loaded, so a prompt is always cut alike."""
        if not (planned.is_context_fixed or self.context):
            return Window(loaded, max(planned.growth_limit, loaded), planned.request_context)
        if planned.is_context_fixed and not self.is_context_requested:
            tokens = min(planned.request_context, loaded)
        else:
            tokens = min(self.context, loaded)
        return Window(tokens, tokens, tokens)


def _launch_options(options: Options) -> Options:
    return {
        name: value
        for name, value in options.items()
        if name in OPTIONS and OPTIONS[name].shapes_launch and _OPEN.get(name) != value
    }


def _key(model: Model, settings: dict[str, str], parameters: Options) -> str:
    others = sorted(item for item in parameters.items() if item[0] != "num_ctx")
    files = f"{model.identity} {model.adapters} {model.draft}"
    return f"{files} {sorted(settings.items())} {others}{renderer_of(model.instructions)}"
