"""What is minimised. Each objective is one file, which says where its batches come from, and its loss."""

from mlx_stable.errors import InputError
from mlx_stable.options import DEFAULT_BETA, ObjectiveOptions
from mlx_stable.training.objectives.base import Objective
from mlx_stable.training.objectives.dpo import Dpo
from mlx_stable.training.objectives.grpo import Grpo
from mlx_stable.training.objectives.orpo import Orpo
from mlx_stable.training.objectives.sft import Sft

OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft, "dpo": Dpo, "orpo": Orpo, "grpo": Grpo}


def objective_class(options: ObjectiveOptions) -> type[Objective]:
    chosen = OBJECTIVES[options.objective]
    if options.preference_beta != DEFAULT_BETA and not chosen.uses_beta:
        others = ", ".join(name for name, kind in OBJECTIVES.items() if kind.uses_beta)
        raise InputError(f"--beta applies to --objective {others}. Choose one, or leave it out.")
    return chosen
