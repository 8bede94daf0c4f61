"""Users' files -> `Example`. This package uses no model and no MLX."""
