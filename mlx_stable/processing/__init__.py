"""Example -> Batch: tokens, MLX image operations, the feature cache, the sampler and the loader."""
