"""Users' files -> `Example`. Knows no model and no MLX."""
