"""The `tlane` command: a module for each subcommand, and the helpers that they share."""
