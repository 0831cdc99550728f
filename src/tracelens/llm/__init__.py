"""Model requests, responses and streams: their types, the provider protocols, prices and a chat client."""
