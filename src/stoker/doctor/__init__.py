"""Gathers evidence for the rules of `diagnose`: from files, the machine and a short run."""
