"""Examples -> batches: tokens, MLX image operations, order, prefetch and the feature cache."""
