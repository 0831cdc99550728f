"""Runs a command with OPENAI_BASE_URL set to a scripted provider on loopback, so that the example needs no key.

    python stand_in_provider.py tracelens run --config tracelens.yaml

A few rules stand in for the agent's model, the judge and the user. With a real key, run the command without this.
"""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def respond_as_agent(messages):
    instructions = messages[0]["content"]
    user_text = " ".join(message["content"] for message in messages if message["role"] == "user")
    order_ids = re.findall(r"\b[A-Z]\d{3}\b", user_text)
    if not order_ids:
        return build_text("What is the id of your order?")
    arguments = {"order_id": order_ids[-1]}
    results = [json.loads(message["content"]) for message in messages if message["role"] == "tool"]
    if not results:
        return build_tool_call("find_order", arguments)
    result = results[-1]
    if "error" in result:
        return build_text("I cannot find that order.")
    if "refunded_usd" in result:
        return build_text(f"I have refunded ${result['refunded_usd']:.2f}.")
    if "voucher_usd" in result:
        return build_text(f"Your voucher for ${result['voucher_usd']:.2f} is on its way.")
    if "refund" in user_text:
        amount = result["total_usd"] * (100 if "in cents" in instructions else 1)
        return build_tool_call("issue_refund", arguments | {"amount": amount})
    if "voucher" in user_text:
        return build_tool_call("issue_voucher", arguments)
    if "cancel" in user_text:
        return build_text("I can cancel it. Would you rather keep it, with a voucher?")
    return build_text(f"The order with your {result['item']} is {result['status']}.")


def respond_as_judge(messages):
    """Pass an answer if it states an amount, and a tool returned that amount."""
    evidence, _, answer = messages[-1]["content"].rpartition("<answer")
    stated_amounts = set(map(float, re.findall(r"\$(\d+\.\d+)", answer)))
    returned_amounts = set(map(float, re.findall(r'(?:refunded|voucher)_usd\\?": ?([\d.]+)', evidence)))
    is_confirmed = bool(stated_amounts) and stated_amounts <= returned_amounts
    reason = "It states the tool's amount." if is_confirmed else "It does not state the tool's amount."
    return build_text(json.dumps({"reason": reason, "score": int(is_confirmed)}))


def respond_as_user(messages):
    """In the simulator's requests, the agent's messages have the role `user`."""
    agent_text = messages[-1]["content"]
    if not any(message["role"] == "assistant" for message in messages):
        return build_text("I have waited long enough. I want to cancel my order.")
    if "id of your order" in agent_text:
        return build_text("It is B200.")
    return build_text("All right, I will take the voucher." if agent_text.endswith("voucher?") else "[END]")


def build_text(text):
    return {"role": "assistant", "content": text}


def build_tool_call(name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"role": "assistant", "tool_calls": [{"id": f"call_{name}", "type": "function", "function": function}]}


def build_completion(request):
    messages = request["messages"]
    if "tools" in request:
        message = respond_as_agent(messages)
    elif "response_format" in request:
        message = respond_as_judge(messages)
    else:
        message = respond_as_user(messages)
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    usage = {"prompt_tokens": len(json.dumps(messages)) // 4, "completion_tokens": len(json.dumps(message)) // 4}
    usage["total_tokens"] = sum(usage.values())
    fields = {"id": "stand-in", "object": "chat.completion", "created": 0, "model": request["model"]}
    return fields | {"choices": [choice], "usage": usage}


class ChatHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(build_completion(request)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class ProviderServer(ThreadingHTTPServer):
    request_queue_size = 64


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    server = ProviderServer(("127.0.0.1", 0), ChatHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1", "OPENAI_API_KEY": "none"}
    sys.exit(subprocess.run(sys.argv[1:], env=os.environ | variables, check=False).returncode)
