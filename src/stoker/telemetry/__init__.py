"""The account of requests, replies and loads, from which every report is made.

`requests` has one request's record, which adds to its model's tally in `recorder`. `timings`
stores the finished replies of a launch, and `reports` has the shapes that clients are sent.
"""
