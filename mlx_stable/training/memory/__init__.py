"""Chooses how a step runs on this machine, and runs it that way."""
