"""Pure: turns the lines of logs into facts, and facts into findings."""
