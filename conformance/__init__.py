"""Runs stoker against data that other programs recorded."""
