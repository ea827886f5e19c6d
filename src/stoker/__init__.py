"""Run language models on your own machines, on llama.cpp.

    with stoker.load("hf.co/HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        print(model.chat("What is the capital of France?").text)

Only the names in `__all__` are public, and every submodule is internal. Each name is imported on
first use, since every command and the embedded engine import this package too.
"""

TYPE_CHECKING = False  # Importing `typing` would take longer than all the rest.
if TYPE_CHECKING:
    from stoker.errors import (
        ContextFullError,
        DoesNotFitError,
        EngineError,
        InputError,
        NotFoundError,
        ServerError,
        StokerError,
    )
    from stoker.library import ChatOptions, LoadedModel, Reply, ReplyStream, ToolCall, load

__version__ = "0.2.0"
__all__ = [
    "ChatOptions",
    "ContextFullError",
    "DoesNotFitError",
    "EngineError",
    "InputError",
    "LoadedModel",
    "NotFoundError",
    "Reply",
    "ReplyStream",
    "ServerError",
    "StokerError",
    "ToolCall",
    "__version__",
    "load",
]

if not TYPE_CHECKING:  # Or else type checkers would accept any name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'stoker' has no attribute {name!r}")
        from stoker import errors, library

        return getattr(errors if name.endswith("Error") else library, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
