"""From settings and facts to a command line. Pure: no I/O, no clock."""
