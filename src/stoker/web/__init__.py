"""The page: static files, and the routes that only it needs."""

from stoker.web.files import add_files, home
from stoker.web.reports import add_reports

__all__ = ["add_files", "add_reports", "home"]
