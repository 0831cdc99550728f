"""The on-disk formats of a run's trials, each with its reader and its writer."""
