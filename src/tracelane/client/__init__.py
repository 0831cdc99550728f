"""The client of the gateway's HTTP API, used by the SDK and the commands."""
