"""What is trained, a LoRA adapter or full weights, and its files."""
