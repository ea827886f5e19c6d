"""The one account of requests, replies and loads, from which every report is made."""
