"""A mock chat model, so that the example needs no API key. It matches the keywords that its system prompt lists."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def classify_ticket(system_prompt, ticket):
    """Return the team of the first "- team: keyword, keyword" line of `system_prompt` that matches `ticket`."""
    for team, keywords in re.findall(r"^- (\w+): (.+)$", system_prompt, re.MULTILINE):
        if any(keyword in ticket.lower() for keyword in keywords.split(", ")):
            return team
    return "general"


class ChatCompletionsHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        system_prompt = request["messages"][0]["content"]
        ticket = request["messages"][-1]["content"]
        message = {"role": "assistant", "content": classify_ticket(system_prompt, ticket)}
        response = {
            "model": "toy",
            "choices": [{"message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": len(system_prompt + ticket) // 4, "completion_tokens": 1},
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *_):
        """Disable the access log."""


def start_server():
    """Serve the model on a daemon thread, and return its base URL."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), ChatCompletionsHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"
