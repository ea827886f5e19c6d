"""Coverage-guided fuzzing of stoker's parsers: `python -m fuzz TARGET [libFuzzer's flags]`."""

# Each is a module of `fuzz.targets`, with the modules whose coverage guides it.
TARGETS = {
    "archive": ("stoker.engine.archives", "tarfile", "zipfile"),
    "gguf": (
        "stoker.gguf",
        "stoker.describe",
        "stoker.launch.memory",
        "stoker.launch.architectures",
    ),
    "log": ("stoker.doctor",),
    "manifest": ("stoker.models.manifests", "stoker.models.layers", "stoker.models.model"),
    "modelfile": ("stoker.templates.modelfile",),
    "output": ("stoker.templates.output",),
    "preset": ("stoker.launch",),
    "request": ("stoker.server", "stoker.inference", "stoker.templates.data"),
    "template": ("stoker.templates.go", "stoker.templates.template"),
}
