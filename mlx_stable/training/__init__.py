"""The loop, and what keeps it finite and resumable."""
