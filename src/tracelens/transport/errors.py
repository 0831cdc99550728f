"""The transport's error type, which callers can catch without importing aiohttp."""


class HTTPStatusError(Exception):
    """The server responded with an error that is neither retryable nor an infrastructure error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status
