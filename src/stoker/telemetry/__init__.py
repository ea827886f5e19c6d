"""The account of requests, replies and loads, from which every report is made.

`requests` counts each request and each model's totals, `timings` stores the finished replies of a
launch, and `reports` has the shapes that clients are sent.
"""
