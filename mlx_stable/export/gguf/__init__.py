"""Exports for llama.cpp, Ollama and LM Studio. Only `exporter` can be imported without the gguf package."""
