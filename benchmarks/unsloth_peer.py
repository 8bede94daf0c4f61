"""Drives unsloth-zoo's MLX trainer, in that package's own environment."""

import json
import sys
from pathlib import Path

import mlx.core as mx
from PIL import Image
from unsloth_zoo.mlx.loader import FastMLXModel
from unsloth_zoo.mlx.trainer import MLXTrainer, MLXTrainingConfig, train_on_responses_only


def main() -> None:
    job = json.loads(sys.argv[1])
    rows = [json.loads(line) for line in Path(job["data"], "train.jsonl").read_text().splitlines()]
    for row in rows:
        row["images"] = [Image.open(path).convert("RGB") for path in row["images"]]
    model, processor = FastMLXModel.from_pretrained(
        job["model"], dtype=getattr(mx, job["dtype"]), load_in_4bit=False, text_only=False
    )
    model = FastMLXModel.get_peft_model(
        model, r=job["lora_rank"], lora_alpha=job["lora_alpha"], use_gradient_checkpointing=False
    )
    settings = MLXTrainingConfig(
        per_device_train_batch_size=4,
        gradient_accumulation_steps=1,
        max_steps=job["epochs"] * len(rows) // 4,
        learning_rate=job["learning_rate"],
        lr_scheduler_type="constant",
        warmup_steps=0,
        weight_decay=0.0,
        max_grad_norm=1.0,
        gradient_checkpointing=False,
        output_dir=job["output"],
    )
    trainer = MLXTrainer(model, processor.tokenizer, rows, args=settings, processor=processor)
    trainer = train_on_responses_only(trainer, "User:", "Assistant:")
    trainer.train()


if __name__ == "__main__":
    main()
