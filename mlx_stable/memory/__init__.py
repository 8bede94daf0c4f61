"""Measures what the work needs in memory, and plans how to run it on this machine."""
