"""The command line's side of a conversation: HTTP requests, the chat and its record on disk."""
