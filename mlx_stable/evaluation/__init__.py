"""Scores a model and its adapter."""
