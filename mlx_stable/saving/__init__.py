"""Writes a model's folder: its merged weights, its tokenizer and its processor."""
