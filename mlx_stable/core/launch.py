"""Whether mlx.launch started this process. It needs no MLX, so a command can ask before it imports any."""

import os


def launched_rank() -> int | None:
    """This process's rank, if mlx.launch started it."""
    rank = os.environ.get("MLX_RANK", os.environ.get("OMPI_COMM_WORLD_RANK", ""))
    return int(rank) if rank.isdigit() else None
