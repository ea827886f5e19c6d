"""What happens once, for every dialect, between a parsed request and the engine."""
