"""Keeps a run finite and sound."""
