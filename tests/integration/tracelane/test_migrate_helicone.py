"""`tlane migrate helicone`. The migrated apps are run in e2e/tracelane/test_migrated_apps.py."""

import ast
import random
import re
import stat

import pytest
from dotenv import dotenv_values

from support.project import Project
from support.sample_apps import (
    GATEWAY_ENDPOINT,
    HELICONE_ENV_FILE,
    HELICONE_KEY_SOURCE,
    apply_migration,
    run_migration,
    snapshot_files,
    write_files,
)

# In the sample projects below, <URL> and <AUTH> are placeholders for these two expressions.
HELICONE_URL = '"https://oai.helicone.ai/v1"'
AUTH_HEADERS = '{"Helicone-Auth": "Bearer sk-helicone-a"}'
OPENAI_URL = '"https://api.openai.com/v1"'
BASE_URL_ENV_LINE = "OPENAI_BASE_URL=https://oai.helicone.ai/v1"
PYTHON_CLIENT = "OpenAI(base_url=<URL>, default_headers=<AUTH>)"
JAVASCRIPT_CLIENT = "new OpenAI({ baseURL: <URL>, defaultHeaders: <AUTH> })"


def parse_diagnostic_locations(output):
    """Return the `path` or `path:line` of each diagnostic in `output`."""
    return set(re.findall(r"^  (\S+?(?::\d+)?): ", output, re.MULTILINE))


def migrate_sample(project, sources):
    """Write and migrate `sources`. Return the names of the changed files, and the diagnostics' locations."""
    for name, source in sources.items():
        project.write(name, source.replace("<URL>", HELICONE_URL).replace("<AUTH>", AUTH_HEADERS))
    original_files = snapshot_files(project)
    locations = parse_diagnostic_locations(apply_migration(project))
    changed_files = {name for name, content in original_files.items() if project.read_bytes(name) != content}
    return changed_files, locations


def test_migrate_without_confirmed_apply_writes_nothing(project):
    project.write("app/a.py", HELICONE_KEY_SOURCE)
    original_files = snapshot_files(project)
    arguments = ("--dir", "app")
    assert '+key = os.getenv("TRACELANE_API_KEY")' in run_migration(project, *arguments, stdin="y\n")
    run_migration(project, *arguments, "--apply", stdin="n\n")
    assert "--yes" in run_migration(project, *arguments, "--apply", expected_exit_code=2)
    assert "--apply" in run_migration(project, *arguments, "--yes", expected_exit_code=2)
    run_migration(project, *arguments, endpoint='http://a/"+evil()+"', expected_exit_code=2)
    assert snapshot_files(project) == original_files


def test_migrate_confirmed_apply_rewrites_directory_and_creates_backup(project):
    project.write("app/a.py", HELICONE_KEY_SOURCE)
    project.write("outside.py", HELICONE_KEY_SOURCE)
    run_migration(project, "--dir", "app", "--apply", stdin="y\n")
    assert project.read_text("app/a.py") == HELICONE_KEY_SOURCE.replace("HELICONE", "TRACELANE")
    assert project.read_text("outside.py") == HELICONE_KEY_SOURCE
    [backup_path] = project.directory.glob("app/.tracelane-backup/*/a.py")
    assert backup_path.read_text() == HELICONE_KEY_SOURCE


def test_migrate_env_files_preserves_values_and_redacts_secrets(project):
    project.write(".env", HELICONE_ENV_FILE + "OPENAI_BASE_URL='https://oai.helicone.ai/v1' # pin 4711\n")
    project.write("web/.env", "TRACELANE_API_KEY=existing-key\n")
    project.write("web/.env.local", 'HELICONE_API_KEY="first\nsecond=="\n')
    project.write(
        "a.ts",
        'f({ auth: ["me", "hunter2"], u: "https://oai.helicone.ai/v1", db: "pg://me:swordfish@db" }, "\x1b[2J");',
    )
    output = apply_migration(project)
    assert not re.search("old-helicone-key|provider-key|4711|first|second|hunter2|swordfish|\x1b", output)
    assert project.read_text(".env").splitlines()[2:] == [
        "export TRACELANE_API_KEY=",
        '# export HELICONE_API_KEY="old-helicone-key"',
        f"TRACELANE_GATEWAY_URL={GATEWAY_ENDPOINT}/v1",
        "# HELICONE_BASE_URL=https://oai.helicone.ai/v1",
        "# TRACELANE_CACHE_ENABLED=true",
        f"OPENAI_BASE_URL='{GATEWAY_ENDPOINT}/v1' # pin 4711",
    ]
    assert dotenv_values(project.directory / "web/.env.local") == {}


def test_migrate_lazy_import_of_os_adds_no_import(project):
    imports = "lazy import os\nlazy from openai import OpenAI\n"
    project.write("a.py", f"{imports}OpenAI(base_url={HELICONE_URL})\n")
    apply_migration(project)
    expected_call = f'OpenAI(api_key=os.environ["TRACELANE_API_KEY"], base_url="{GATEWAY_ENDPOINT}/v1")'
    assert project.read_text("a.py") == f"{imports}{expected_call}\n"


def test_migrate_typescript_preserves_types_and_jsx(project):
    project.write(
        "a.ts",
        """\
        import { HeliconeOpenAI } from '@helicone/helicone';
        const key = <string>other, helicone = process.env.HELICONE_API_KEY! as string;
        export const c: HeliconeOpenAI = new HeliconeOpenAI({ apiKey: key });
        headers.set("Helicone-Auth", `Bearer ${helicone}`);
        fetch("https://oai.helicone.ai/v1/models" as string, { headers });
        """,
    )
    project.write("b.tsx", "export const A = () => <p title={process.env.HELICONE_API_KEY}>Don't HELICONE_API_KEY</p>;")
    apply_migration(project)
    expected_options = f'{{ baseURL: "{GATEWAY_ENDPOINT}/v1", apiKey: process.env.TRACELANE_API_KEY }}'
    assert project.read_text("a.ts").splitlines() == [
        'import OpenAI from "openai";',
        "const key = <string>other, helicone = process.env.TRACELANE_API_KEY! as string;",
        f"export const c: OpenAI = new OpenAI({expected_options});",
        'headers.set("x-tracelane-api-key", `${helicone}`);',
        f'fetch("{GATEWAY_ENDPOINT}/v1/models" as string, {{ headers }});',
    ]
    assert "{process.env.TRACELANE_API_KEY}>Don't HELICONE_API_KEY" in project.read_text("b.tsx")


def test_migrate_unsupported_files_reports_them_and_changes_none(project):
    third_lines_by_name = {
        "azure.py": 'h = {"Helicone-OpenAI-Api-Base": "https://a.example"}',
        "groq.py": 'url = "https://groq.helicone.ai/openai/v1"',
        "key_in_path.py": 'url = f"https://oai.helicone.ai/{key}/v1"',
        "logger.py": "from helicone_async import HeliconeAsyncLogger",
        "self_hosted.py": 'OpenAI(base_url="http://self-hosted/v1", default_headers={"Helicone-Auth": key})',
        "sets_key.py": 'os.environ["HELICONE_API_KEY"] = "abc"',
        "spread.py": "from helicone import HeliconeOpenAI; HeliconeOpenAI(**options)",
        "invalid.py": "x = = 1",
    }
    unsupported_files = {name: f"{HELICONE_KEY_SOURCE}{line}\n" for name, line in third_lines_by_name.items()}
    unsupported_files |= {
        "latin1.py": f"{HELICONE_KEY_SOURCE}# café\n".encode("latin-1"),
        "nested.py": HELICONE_KEY_SOURCE + "(" * 5000 + ")" * 5000,
        "nested.js": "process.env.HELICONE_API_KEY;" + "[" * 5000 + "]" * 5000,
        "oversized.js": "process.env.HELICONE_API_KEY;" * 40_000,
        "api.js": 'const k = process.env.HELICONE_API_KEY;\nfetch("https://api.helicone.ai/v1/request");',
        "compose.yaml": "environment:\n  - HELICONE_API_KEY\n",
    }
    write_files(project, unsupported_files)
    original_files = snapshot_files(project)
    project.write(".env", "HELICONE_API_KEY=old\n")
    project.write(
        "supported.py", f'h = {{"Helicone-Auth": "Bearer abc",\n     "Helicone-User-Id": "u"}}\nget({HELICONE_URL}, h)'
    )
    skipped_locations = {f"{name}:3" for name in third_lines_by_name}
    skipped_locations |= {"latin1.py:3", "nested.py:1", "nested.js:1", "oversized.js", "api.js:2", "compose.yaml:2"}

    # A dry run reports the original line numbers, and --apply those of the rewritten files.
    assert parse_diagnostic_locations(run_migration(project)) == skipped_locations | {".env:1", "supported.py:2"}
    assert parse_diagnostic_locations(apply_migration(project)) == skipped_locations | {".env:2", "supported.py:3"}
    assert original_files.items() <= snapshot_files(project).items()
    assert dotenv_values(project.directory / ".env") == {"TRACELANE_API_KEY": "", "HELICONE_API_KEY": "old"}
    assert "Nothing to change" in apply_migration(project)


@pytest.mark.parametrize(
    ("url_filename", "url_definition", "client_code"),
    [
        ("settings.py", 'URL = "https://groq.helicone.ai/openai/v1"\n', "from settings import URL; get(URL, headers)"),
        (".env", "HELICONE_BASE_URL=http://self-hosted/v1\n", 'get(os.environ["HELICONE_BASE_URL"], headers)'),
    ],
    ids=["module", "env_file"],
)
def test_migrate_header_with_unsupported_url_in_other_file_skips_both(
    project, url_filename, url_definition, client_code
):
    client_source = HELICONE_KEY_SOURCE + 'headers = {"Helicone-Auth": f"Bearer {key}"}; ' + client_code
    project.write(url_filename, url_definition)
    project.write("client.py", client_source)
    project.write("independent.py", f'@run\ndef f(): OpenAI(base_url={HELICONE_URL}, api_key="sk-helicone-a")\n')
    assert parse_diagnostic_locations(apply_migration(project)) == {f"{url_filename}:1", "client.py:3"}
    assert project.read_text(url_filename) == url_definition
    assert project.read_text("client.py") == client_source
    expected_prefix = f'import os\n@run\ndef f(): OpenAI(base_url="{GATEWAY_ENDPOINT}/v1"'
    assert project.read_text("independent.py").startswith(expected_prefix)


UNSAFE_KEY_FLOWS = {
    "conditional_url": (
        {"a.py": f"OpenAI(default_headers=<AUTH>,\nbase_url=<URL> if USE else {OPENAI_URL})"},
        {"a.py:2"},
    ),
    "ternary_url": (
        {"a.ts": "new OpenAI({ defaultHeaders: <AUTH>,\nbaseURL: live ? <URL> : undefined });"},
        {"a.ts:2"},
    ),
    "unknown_variable": ({"a.py": 'h = <AUTH>\nOpenAI(base_url=getenv("URL", <URL>), default_headers=h)'}, {"a.py:2"}),
    "shared_headers": (
        {"a.js": f"const h = <AUTH>;\nfetch(<URL>, {{ h }});\nfetch({OPENAI_URL}, {{ h }});"},
        {"a.js:3"},
    ),
    "conditional_option": (
        {"a.py": 'o = {"default_headers": <AUTH>}\nif USE: o["base_url"] = <URL>\nOpenAI(**o)'},
        {"a.py:3"},
    ),
    "unset_variable": ({"a.py": 'OpenAI(base_url=getenv("HELICONE_BASE_URL"), default_headers=<AUTH>)'}, {"a.py:1"}),
    "no_client": ({"a.py": "headers = <AUTH>"}, {"a.py:1"}),
    "loop_variable": (
        {"a.py": "url = <URL>\nfor url in urls: OpenAI(base_url=url, default_headers=<AUTH>)"},
        {"a.py:2"},
    ),
    "reassigned_url": (
        {"a.js": "const o = { baseURL: <URL>, headers: <AUTH> };\nif (direct) o.baseURL = undefined;"},
        {"a.js:2"},
    ),
    "spread_override": (
        {"a.js": "const o = { baseURL: <URL>, headers: <AUTH> };\nf({ ...o, baseURL: other });"},
        {"a.js:2"},
    ),
    "url_in_compose_file": (
        {"a.py": "OpenAI(default_headers=<AUTH>)", "compose.yml": f"- {BASE_URL_ENV_LINE}"},
        {"a.py:1", "compose.yml:1"},
    ),
    "conflicting_env_files": (
        {"a.py": "OpenAI(default_headers=<AUTH>)", ".env": BASE_URL_ENV_LINE, "b.env": "OPENAI_BASE_URL=http://b"},
        {"a.py:1", ".env:1"},
    ),
    "imported_headers": (
        {"h.py": "H = <AUTH>", "a.py": "from h import H as h\nOpenAI(base_url=url, default_headers=h)"},
        {"h.py:1"},
    ),
    "imported_key": (
        {
            "k.py": 'KEY = getenv("HELICONE_API_KEY")',
            "a.py": "import k\nOpenAI(base_url=<URL> if USE else None, api_key=k.KEY)",
        },
        {"k.py:1", "a.py:2"},
    ),
}


@pytest.mark.parametrize(("sources", "expected_locations"), UNSAFE_KEY_FLOWS.values(), ids=UNSAFE_KEY_FLOWS)
def test_migrate_key_that_may_flow_to_other_host_skips_files(project, sources, expected_locations):
    changed_files, locations = migrate_sample(project, sources)
    assert changed_files == set()
    assert locations == expected_locations


SAFE_KEY_FLOWS = {
    "url_in_env_file": {"a.py": "OpenAI(default_headers=<AUTH>)", ".env": BASE_URL_ENV_LINE},
    "concatenated_url": {
        "a.py": 'def h(): return <AUTH>\nurl = <URL>\nurl = url + "/models"\nget(f"{url}?a", headers=h())'
    },
    "local_scope": {"a.py": "def f():\n h = <AUTH>\n get(<URL>, h=h)\ndef g():\n h = {}\n get(other, h=h)"},
    "session_headers": {
        "a.py": "headers = <AUTH>\ns.headers.update(headers)\nprint(s.post(<URL>).ok, response.headers)"
    },
    "module_attributes": {"a.py": "if USE:\n openai.base_url = <URL>\n openai.default_headers = <AUTH>"},
    "extra_headers": {"a.py": "c = OpenAI(base_url=<URL>)\nc.chat.completions.create(extra_headers=<AUTH>)"},
    "key_as_condition": {
        "a.py": f'def f():\n if getenv("HELICONE_API_KEY"): return {PYTHON_CLIENT}\n return OpenAI()\n'
        "f().responses.create()"
    },
    "default_url": {
        "a.ts": "const h = <AUTH>; f({ baseURL: process.env.HELICONE_BASE_URL! ?? <URL>, headers: { ...h } });"
    },
    "imported_url_and_headers": {
        "h.ts": "export const headers = <AUTH>;",
        "lib/config.ts": "export const config = { api: <URL> };",
        "a.ts": 'import { headers } from "./h.js"; import { config } from "@/lib";\n'
        "new OpenAI({ baseURL: config.api, apiKey: process.env.HELICONE_API_KEY, headers });",
    },
}


@pytest.mark.parametrize("sources", SAFE_KEY_FLOWS.values(), ids=SAFE_KEY_FLOWS)
def test_migrate_key_that_flows_only_to_gateway_rewrites_all_files(project, sources):
    changed_files, _ = migrate_sample(project, sources)
    assert changed_files == sources.keys()


def test_migrate_client_with_unsupported_route_skips_file(project):
    sources = {
        "speech.py": f"c = {PYTHON_CLIENT}\nc.audio.speech.create()",
        "field.ts": f"class A {{ ai = {JAVASCRIPT_CLIENT};\nf() {{ this.ai.batches.retrieve(id); }} }}",
        "raw_url.py": 'BASE = <URL>\npost(f"{BASE}/images/generations", headers=<AUTH>)',
        "factory.py": f"def create_client(): return {PYTHON_CLIENT}",
        "batch.py": "from factory import create_client\nai = create_client()\nai.files.create()",
        "options.py": 'o = {"base_url": <URL>, "default_headers": <AUTH>}\nc = OpenAI(**o)\nc.batches.list()',
        "module.py": "openai.base_url = <URL>\nopenai.files.list()",
        "parameter.py": "def f(ai):\n ai.audio.speech.create()",
        "direct.py": "ai = OpenAI()\nai.audio.speech.create()",
        "chat.py": f"c = {PYTHON_CLIENT}\nresponse = c.chat.completions.create(request.files)\n"
        "response.images, db.files.create()\n"
        'get(f"{cdn}/images/logo")\njob = run(c)\njob.files\ndef f():\n c = drive()\n c.files.list()',
    }
    changed_files, locations = migrate_sample(project, sources)
    assert changed_files == {"chat.py"}
    assert locations == {
        "speech.py:2",
        "field.ts:2",
        "raw_url.py:2",
        "factory.py:1",
        "options.py:3",
        "module.py:2",
        "parameter.py:2",
    }


def test_migrate_symlinks_and_installed_packages_changes_neither(tmp_path):
    app = Project(tmp_path / "app")
    external_path = Project(tmp_path / "external").write("a.py", HELICONE_KEY_SOURCE)
    excluded_files = ["node_modules/a/a.py", "dist/a.py", "env/lib/a.py"]
    write_files(app, dict.fromkeys([*excluded_files, "env/pyvenv.cfg", "regular.py"], HELICONE_KEY_SOURCE))
    symlinks = {"a.py": external_path, "lib": external_path.parent, "loop": app.directory, "alias.py": "regular.py"}
    for name, target in symlinks.items():
        (app.directory / name).symlink_to(target)

    assert parse_diagnostic_locations(apply_migration(app)) == {"a.py", "lib"}
    assert external_path.read_text() == HELICONE_KEY_SOURCE
    assert {app.read_text(name) for name in excluded_files} == {HELICONE_KEY_SOURCE}
    assert "TRACELANE" in app.read_text("alias.py")
    assert all((app.directory / name).is_symlink() for name in symlinks)


def join_with_random_layout(rng, items, comment_marker):
    """Return `items` as a comma-separated list in random order, with random whitespace and comments."""
    rng.shuffle(items)
    separators = ["", " ", "\n\t", f" {comment_marker} é {rng.random()}\n  "]
    code = ",".join(rng.choice(separators) + item for item in items)
    return code + rng.choice(["", ","]) + rng.choice(separators)


def generate_client_code(rng, is_python):
    """Return a statement that creates a Helicone client, with random options and layout."""
    if is_python:
        comment_marker = "#"
        url_option, key_option, headers_option = ("base_url=", "api_key=", "default_headers=")
    else:
        comment_marker = "//"
        url_option, key_option, headers_option = ("baseURL: ", "apiKey: ", "defaultHeaders: ")
    extra_headers = rng.sample(['"Authorization": (k)', "'é\U0001f600': 'x'"], rng.randrange(3))
    headers = join_with_random_layout(rng, ['"Helicone-Auth": "Bearer abc"', *extra_headers], comment_marker)
    options = [f"{url_option}'https://oai.helicone.ai/v1'", f"{headers_option}{{{headers}}}"]
    api_key = rng.choice(["k", "(k)", "'abc'"])
    if rng.random() < 0.5:
        options.insert(1, f"{key_option}{api_key}")
    arguments = join_with_random_layout(rng, options, comment_marker)
    return f"c = OpenAI({arguments})" if is_python else f"const c = new OpenAI({{{arguments}}});"


def find_comments_and_byte_order_mark(source):
    return re.findall(r"é [\d.]+|^\ufeff", source)


def test_migrate_random_layout_preserves_comments_newlines_and_mode(project):
    rng = random.Random(7)
    samples = []
    for index in range(120):
        is_python = index % 2 == 1
        newline = rng.choice(["\n", "\r\n"])
        source = rng.choice(["", "\ufeff"]) + "\n" + generate_client_code(rng, is_python) + rng.choice(["", "\n"])
        mode = rng.choice([0o600, 0o644, 0o755])
        path = project.write(f"{index}.py" if is_python else f"{index}.ts", source.replace("\n", newline).encode())
        path.chmod(mode)
        samples.append((path, source, newline, mode))

    assert parse_diagnostic_locations(apply_migration(project)) == set()
    for path, original_source, newline, mode in samples:
        migrated_source = path.read_bytes().decode()
        assert find_comments_and_byte_order_mark(migrated_source) == find_comments_and_byte_order_mark(original_source)
        assert set(re.findall(r"\r?\n", migrated_source)) == {newline}
        assert stat.S_IMODE(path.stat().st_mode) == mode
        assert "helicone" not in migrated_source.lower()
        assert migrated_source.count("TRACELANE_API_KEY") == 2
        assert migrated_source.count("Authorization") == 1
        assert migrated_source.count(GATEWAY_ENDPOINT) == 1
        if path.suffix == ".py":
            assert ast.unparse(ast.parse(path.read_bytes())).startswith("import os\nc = OpenAI(")
