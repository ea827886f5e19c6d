"""Converts safetensors checkpoints to GGUF, without torch and in bounded memory.

`conversion.convert` is the entry point. It reads the checkpoint (`files`, `config`, `behaviour`,
`tokenizer_files`), describes each output file as a `GgufSpec` (`architectures`, `tokenizer`), and
has `writer` quantise and write it. `llama_cpp` hands other architectures to llama.cpp's converter.
"""

from stoker.convert.conversion import Converted, convert, inspect_config, wanted_files
from stoker.convert.writer import QUANTIZATIONS

__all__ = ["QUANTIZATIONS", "Converted", "convert", "inspect_config", "wanted_files"]
