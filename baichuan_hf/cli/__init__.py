"""The `baichuan-hf` command. Each subcommand is a module with a `run` function."""
