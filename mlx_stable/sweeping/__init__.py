"""Tries settings on one loaded model, and keeps the best as an ordinary run."""
