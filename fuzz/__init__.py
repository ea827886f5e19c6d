"""Coverage-guided fuzzing of stoker's parsers: `python -m fuzz TARGET [libFuzzer's flags]`."""

# Each is a module of `fuzz.targets`, with the modules whose coverage guides it.
TARGETS = {
    "archive": ("stoker.engine.archives", "tarfile", "zipfile"),
    "gguf": ("stoker.gguf", "stoker.describe.metadata", "stoker.launch.memory"),
    "log": ("stoker.diagnose",),
    "manifest": ("stoker.store.oci", "stoker.store.instructions", "stoker.facts.options"),
    "modelfile": ("stoker.prompt.modelfile",),
    "output": ("stoker.prompt.output", "stoker.prompt.thinking", "stoker.prompt.tool_calls"),
    "preset": ("stoker.launch",),
    "request": ("stoker.api", "stoker.prompt.template_data"),
    "template": ("stoker.prompt.gotemplate", "stoker.prompt.template_traits"),
}
