"""`Example` -> `Batch`: tokens and targets, image operations in MLX, batching, prefetch and the feature cache."""
