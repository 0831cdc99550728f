"""The generated workflows' comment scripts, run in a shell against a local stand-in for each comments API."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

from support.commands import run_subprocess
from tracelens.scaffold.workflow import Workflow

pytestmark = pytest.mark.skipif(not (shutil.which("jq") and shutil.which("curl")), reason="requires jq and curl")

MARKER = "<!-- tracelens report -->"
TOKEN = "token-1"
BOT = {"user": {"login": "github-actions[bot]"}, "author": {"id": 7}}
PERSON = {"user": {"login": "someone"}, "author": {"id": 8}}
LIST_PATHS = ("/repos/owner/repo/issues/5/comments", "/projects/3/merge_requests/5/notes")
UPDATE_PATHS = {"PATCH": "/repos/owner/repo/issues/comments", "PUT": "/projects/3/merge_requests/5/notes"}


class CommentsHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        comments = self.server.comments
        url = urlsplit(self.path)
        parent_path, _, comment_id = url.path.rpartition("/")
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        if self.headers["authorization"] != f"Bearer {TOKEN}" and self.headers["private-token"] != TOKEN:
            return self.send_error(401)
        response = {"id": 7}
        if self.command == "GET" and url.path in LIST_PATHS:
            page = int(parse_qs(url.query)["page"][0])
            response = comments[100 * (page - 1) : 100 * page]
        elif self.command == "POST" and url.path in LIST_PATHS:
            comments.append(BOT | body | {"id": len(comments)})
        elif parent_path == UPDATE_PATHS.get(self.command):
            comments[int(comment_id)] |= body
        elif url.path != "/user":
            return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(json.dumps(response).encode())

    do_GET = do_POST = do_PATCH = do_PUT = handle_request

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), CommentsHandler) as server:
        server.comments = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def load_workflow(ci_system):
    return yaml.safe_load(Workflow(ci_system, "").render("traceward.whl"))


def post_report(ci_system, server, directory, report, token=TOKEN):
    directory.mkdir()
    if report is not None:
        (directory / "eval/results").mkdir(parents=True)
        (directory / "eval/results/report.md").write_text(report)
    url = f"http://127.0.0.1:{server.server_port}"
    env = {"COMMIT": "c0ffee", "RUN_URL": "https://ci.example.com/1"}
    if ci_system == "github":
        command = ["bash", "-eo", "pipefail", "-c", load_workflow(ci_system)["jobs"]["comment"]["steps"][-1]["run"]]
        env |= {"TOKEN": token, "NUMBER": "5", "GITHUB_API_URL": url, "GITHUB_REPOSITORY": "owner/repo"}
    else:
        command = ["sh", "-ec", *load_workflow(ci_system)["agent-eval-comment"]["script"]]
        env |= {"TRACELENS_COMMENT_TOKEN": token, "CI_API_V4_URL": url}
        env |= {"CI_MERGE_REQUEST_PROJECT_ID": "3", "CI_MERGE_REQUEST_IID": "5"}
    run_subprocess(command, cwd=directory, env=env)


@pytest.mark.parametrize("ci_system", ["github", "gitlab"])
def test_comment_after_several_runs_is_one_with_latest_report(ci_system, server, tmp_path):
    server.comments += [PERSON | {"id": index, "body": f"{MARKER} quoted"} for index in range(150)]

    post_report(ci_system, server, tmp_path / "first", "## PASSED")
    post_report(ci_system, server, tmp_path / "second", '## BLOCKED "é" $(false)\n' + "x" * 100_000)

    *other_comments, comment = server.comments
    assert [other["body"] for other in other_comments] == [f"{MARKER} quoted"] * 150
    assert comment["body"].startswith(f'{MARKER}\n\n## BLOCKED "é" $(false)')
    assert comment["body"].endswith("truncated.\n\nCommit c0ffee. [Full results](https://ci.example.com/1)")
    assert len(comment["body"]) < 65_536


@pytest.mark.parametrize("ci_system", ["github", "gitlab"])
def test_comment_after_run_without_report_no_longer_shows_pass(ci_system, server, tmp_path):
    post_report(ci_system, server, tmp_path / "first", "## PASSED")
    post_report(ci_system, server, tmp_path / "second", None)

    [comment] = server.comments
    assert "The gate wrote no report." in comment["body"]
    assert "PASSED" not in comment["body"]


def test_gitlab_comment_without_token_succeeds_and_posts_nothing(server, tmp_path):
    post_report("gitlab", server, tmp_path / "fork", "## PASSED", token="")
    assert server.comments == []


def test_gitlab_comment_has_no_quick_action(server, tmp_path):
    post_report("gitlab", server, tmp_path / "run", "## BLOCKED\n/close\n")
    assert "\n /close" in server.comments[0]["body"]


def test_github_workflow_writes_only_in_job_without_project_code():
    jobs = load_workflow("github")["jobs"]
    assert jobs["eval"]["permissions"] == {"contents": "read"}
    assert jobs["comment"]["permissions"] == {"pull-requests": "write"}
    assert not any("checkout" in step.get("uses", "") for step in jobs["comment"]["steps"])
