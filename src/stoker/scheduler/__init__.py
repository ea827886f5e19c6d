"""Loads models on demand, lends their engines to requests, and unloads them."""
