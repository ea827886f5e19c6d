"""The one place that builds a server from settings."""

from stoker.app.command_line import read_command_line
from stoker.app.models import obtain_model
from stoker.app.server import private_server, serve

__all__ = ["obtain_model", "private_server", "read_command_line", "serve"]
