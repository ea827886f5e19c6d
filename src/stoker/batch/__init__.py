"""Runs a file of requests, in the line formats of OpenAI's Batch API.

`files` reads the input and keeps the output, which is also the record of what is done. `runner`
orders the requests and sends them.
"""
