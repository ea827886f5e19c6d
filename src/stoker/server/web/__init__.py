"""The page: static files, and the routes that only it needs."""
