"""The starter project that `tracelens init` writes."""
