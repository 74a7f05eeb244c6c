"""The subcommands. Each module lists its own in `COMMANDS`."""
