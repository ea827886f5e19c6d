"""What each kind of line says. Patterns are written as `matching` describes."""
