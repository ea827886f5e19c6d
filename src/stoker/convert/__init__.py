"""Converts safetensors checkpoints to GGUF, without torch and in bounded memory.

`conversion.convert` is the entry point. It reads the checkpoint (`config`, `files`, `tokenizer`,
`behaviour`), describes each output file as a `GgufSpec` (`architectures`), and writes it in chunks
(`quantize`). `llama_cpp` hands other architectures to llama.cpp's converter.
"""

from stoker.convert.conversion import Converted, convert, inspect_config, wanted_files
from stoker.convert.quantize import QUANTIZATIONS

__all__ = ["QUANTIZATIONS", "Converted", "convert", "inspect_config", "wanted_files"]
