"""Measures stoker against other servers from the client's side, in interleaved pairs."""
