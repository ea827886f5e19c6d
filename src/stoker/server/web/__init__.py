"""The browser page: `page` has its routes, `static/` its files, and `markdown` parses for it."""
