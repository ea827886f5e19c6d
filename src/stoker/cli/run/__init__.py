"""The work of `stoker run`.

`start` chooses what to do, `session` holds the chat and its connection, and `display` shows a
reply. `repl` is the chat in a terminal, `inputs` reads what the user types, and `history` keeps
chats on disk.
"""
