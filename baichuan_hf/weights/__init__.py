"""Finding and reading checkpoints and adapters, quantizing, and exports."""
