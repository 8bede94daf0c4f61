"""The seeded runs whose losses are pinned. Paths are relative to a fixture folder."""

USUAL = {
    "model_path": "model",
    "dataset": "photos",
    "prompt": "What colour is this?",
    "lora_rank": 2,
    "learning_rate": 1e-2,
    "dtype": "float32",
    "compile": "off",
    "steps": 6,
}
PAIRS = USUAL | {"dataset": "pairs.jsonl", "learning_rate": 3e-3}
RUNS_0_1_0 = {
    "sft": USUAL | {"validation_fraction": 0.25, "samples": 1, "save_every": 3, "keep_checkpoints": 1},
    "dropout": USUAL | {"lora_dropout": 0.2, "dora": True},
    "dpo": PAIRS | {"objective": "dpo"},
    "orpo": PAIRS | {"objective": "orpo"},
    "accumulation": USUAL | {"batch_size": 2, "gradient_accumulation_steps": 3},
    "float16": USUAL | {"dtype": "float16", "no_image_splitting": True},
}

SMALL = USUAL | {"no_image_splitting": True, "save_every": 3, "keep_checkpoints": 1}
GRPO = {"objective": "grpo", "reward": "reward.py:length", "group_size": 4, "max_new_tokens": 4, "beta": 0.05}
RUNS_0_2_0 = {
    "grpo": SMALL | GRPO,
    "frozen": SMALL | {"freeze_image_tokens": True, "unfrozen_finish": 2},
    "full": SMALL | {"full_fine_tuning": True, "lora_rank": None, "learning_rate": 1e-3},
}
TASKS = {
    name: SMALL | {"dataset": data, "steps": 60, "task": name, "validation_fraction": 0.25, "samples": 0}
    for name, data in (("label", "photos"), *((one, f"{one}.jsonl") for one in ("text", "json", "detection")))
}
SWEEP = SMALL | {"learning_rate": None, "steps": 8, "validation_fraction": 0.17, "samples": 0}
SWEEP |= {"target_modules": "q_proj", "max_new_tokens": 4}
SWEEP_RATES = "--try", "learning-rate=1e-5,1e-3,1e-2,3e-2"
