"""The rules: each reads facts, and names a cause or stays silent."""
