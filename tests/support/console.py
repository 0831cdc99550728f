"""An HTTP client for the console."""

import re
from urllib.parse import urlencode


class ConsoleClient:
    """Signs in with `key`, and then authenticates with only the session cookie."""

    def __init__(self, gateway, key=None, query=""):
        self._gateway = gateway
        form = urlencode({"key": key or gateway.key})
        self.sign_in_response = gateway.request("POST", f"/sign-in{query}", form, key="")
        self.cookie = self.sign_in_response.headers.get("set-cookie", "").partition(";")[0]

    def get(self, path):
        return self._gateway.request("GET", path, key="", headers={"Cookie": self.cookie})

    def post(self, path, headers=None, **fields):
        form = urlencode({"token": self.get_csrf_token()} | fields)
        return self._gateway.request("POST", path, form, key="", headers={"Cookie": self.cookie} | (headers or {}))

    def get_text(self, path):
        """Return the page without its tags, and with whitespace collapsed."""
        response = self.get(path)
        assert response.status == 200, response.body
        return " ".join(re.sub("<[^>]*>", " ", response.body.decode()).split())

    def get_csrf_token(self):
        return re.search('name="token" value="(.*?)"', self.get("/ledger").body.decode())[1]
