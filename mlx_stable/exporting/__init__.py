"""Exports: an adapter for PEFT, or a merged model for MLX, transformers or llama.cpp."""
