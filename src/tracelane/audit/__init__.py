"""Signing and exporting the ledger, independent of the HTTP server."""
