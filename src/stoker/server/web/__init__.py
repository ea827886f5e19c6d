"""The browser page.

`page` has its routes, and `static/` its files. `overview` is what it polls. `markdown/` turns
replies into trees for it.
"""
