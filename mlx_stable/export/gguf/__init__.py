"""Exports for llama.cpp, Ollama and LM Studio. Needs the gguf extra."""
