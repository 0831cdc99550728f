"""The gateway's HTTP routes, and the processes that serve them."""
