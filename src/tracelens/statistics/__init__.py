"""Statistical functions, with no I/O and no dependency on records."""
