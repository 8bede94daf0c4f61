"""LoRA layers and their file format."""
