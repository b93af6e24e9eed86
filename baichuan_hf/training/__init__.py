"""The tiled loss, and what `finetune` adds to `Trainer`."""
