"""Exports: an adapter for PEFT, or a merged model for MLX or transformers."""
