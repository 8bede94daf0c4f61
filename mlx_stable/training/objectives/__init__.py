"""What is minimised. Each objective is one file, which says what it wants of a row, and gives its loss."""

from mlx_stable.core.config import Options
from mlx_stable.data.supervision import Supervision
from mlx_stable.training.objectives.base import Objective
from mlx_stable.training.objectives.dpo import Dpo
from mlx_stable.training.objectives.grpo import Grpo
from mlx_stable.training.objectives.kto import Kto
from mlx_stable.training.objectives.orpo import Orpo
from mlx_stable.training.objectives.sft import Sft

OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft, "dpo": Dpo, "orpo": Orpo, "kto": Kto, "grpo": Grpo}


def supervision_of(options: Options) -> Supervision:
    return OBJECTIVES[options.objective].supervision(options)
