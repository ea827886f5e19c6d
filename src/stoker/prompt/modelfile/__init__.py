"""Modelfiles, read as Ollama reads them and written so that both programs read them back."""

from stoker.prompt.modelfile.cautions import cautions
from stoker.prompt.modelfile.reading import Modelfile, parse_modelfile
from stoker.prompt.modelfile.syntax import Statement
from stoker.prompt.modelfile.writing import render_modelfile

__all__ = ["Modelfile", "Statement", "cautions", "parse_modelfile", "render_modelfile"]
