"""Finds the settings with which one model is fastest for its user, on this machine."""
