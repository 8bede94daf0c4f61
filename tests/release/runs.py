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
RUNS = {
    "sft": USUAL | {"validation_fraction": 0.25, "samples": 1, "save_every": 3, "keep_checkpoints": 1},
    "dropout": USUAL | {"lora_dropout": 0.2, "dora": True},
    "dpo": PAIRS | {"objective": "dpo"},
    "orpo": PAIRS | {"objective": "orpo"},
    "accumulation": USUAL | {"batch_size": 2, "gradient_accumulation_steps": 3},
    "float16": USUAL | {"dtype": "float16", "no_image_splitting": True},
}
