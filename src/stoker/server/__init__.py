"""The HTTP server: its configuration, keys and limits, and the dialects that it speaks."""
