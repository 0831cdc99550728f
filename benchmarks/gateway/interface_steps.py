"""The commands and routes that interfaces.py times, in order. A step may use what an earlier step created.

Steps are `string.Template` strings. `$repeat` is the repeat number, from 1. `$new_<field>` is that field of the latest
POST response with the same repeat number. The other variables come from `InterfaceBenchmark._populate_store`.

A route is `METHOD PATH [BODY]`, where BODY is JSON, or `@name` for a generated body.
"""

EVAL_COMMAND = "eval run --prompt triage --dataset tickets --suite-file suite.json --threshold 1"
COMMANDS = (
    "key create --name new-$repeat",
    "key list",
    "key revoke new-$repeat",
    "traces",
    "trace $trace_id",
    "replay $trace_id",
    "dataset import new-$repeat cases.csv",
    "dataset add new-$repeat --trace $trace_id",
    "dataset freeze new-$repeat",
    "dataset list",
    "dataset show tickets",
    "dataset export tickets --output out.jsonl",
    "dataset remove new-$repeat c1",
    "dataset delete new-$repeat",
    EVAL_COMMAND,
    f"{EVAL_COMMAND} --against production --deterministic",
    "eval list",
    "eval show $eval_run_id",
    "eval publish results.json --prompt triage",
    "prompt create other-$repeat --content Hello.",
    "prompt list triage",
    "prompt versions triage",
    "prompt show triage",
    "prompt diff triage --from-env production --to-env staging",
    "prompt policy triage --min-threshold 1 --dataset tickets",
    "prompt promote triage --version $version --eval-run $eval_run_id",
    "prompt rollback triage --version $repeat",
    "prompt delete other-$repeat",
    "audit pubkey",
    "audit export",
    "verify ledger.ndjson --tenant-pubkey=$public_key",
    "export --pack eu-ai-act-art12",
    "init --no-install --force",
    "import-litellm --force",
)

_EVAL_REQUEST_BODY = (
    '{"prompt_version_id": "1", "concurrency": 1, "cases": {"source": "dataset", "dataset_id": "$dataset_id"}, '
    '"assertions": [{"kind": "regex", "value": "p.ng"}]}'
)
ROUTES = (
    "GET /health",
    "GET /metrics",
    "GET /v1/models",
    "GET /v1/models/fast",
    "POST /v1/chat/completions @chat",
    "POST /v1/responses @input",
    "POST /v1/embeddings @input",
    "POST /v1/messages @messages",
    "POST /v1/messages/count_tokens @messages",
    "GET /v1/traces",
    "GET /v1/traces/$trace_id/spans",
    "GET /v1/auth/whoami",
    'POST /v1/keys {"name": "new", "scope": ["chat"]}',
    "GET /v1/keys",
    "GET /v1/keys/$key_id",
    "DELETE /v1/keys/$new_id",
    "GET /v1/audit/export",
    "GET /v1/audit/pubkey",
    "GET /v1/audit/summary",
    "GET /v1/prompts",
    "GET /v1/prompts/triage",
    "GET /v1/prompts/triage/configuration",
    "GET /v1/prompts/triage/versions",
    "GET /v1/prompts/triage/versions/1",
    "GET /v1/prompts/triage/history",
    "GET /v1/prompts/triage/environments",
    'POST /v1/prompts/other/versions {"content": "Edit $repeat."}',
    "DELETE /v1/prompts/other",
    'POST /v1/prompts/triage/promote {"to_version_id": "$version", "eval_run_id": "$eval_run_id"}',
    'POST /v1/prompts/triage/rollback {"to_version_id": "$repeat"}',
    'PUT /v1/prompts/triage/policy {"min_threshold": 1}',
    "DELETE /v1/prompts/triage/policy",
    'POST /v1/datasets {"name": "api-$repeat"}',
    "POST /v1/datasets/$new_dataset_id/import @cases",
    'POST /v1/datasets/$new_dataset_id/items {"trace_id": "$trace_id"}',
    "POST /v1/datasets/$new_dataset_id/snapshots",
    "GET /v1/datasets",
    "GET /v1/datasets/$dataset_id",
    "GET /v1/datasets/$dataset_id/items",
    "GET /v1/datasets/$dataset_id/snapshots",
    "GET /v1/datasets/$dataset_id/export",
    'PATCH /v1/datasets/$dataset_id/items/c$repeat {"expected_output": "pong"}',
    "DELETE /v1/datasets/$dataset_id/items/c$repeat",
    "DELETE /v1/datasets/$new_dataset_id",
    "GET /v1/prompts/triage/evals",
    "GET /v1/prompts/triage/evals/$eval_run_id",
    "POST /v1/prompts/triage/evals/publish @results",
    f"POST /v1/prompts/triage/evals {_EVAL_REQUEST_BODY}",
    "DELETE /v1/prompts/triage/evals/$new_eval_run_id",
)

# migration_time.py, postgresql_rate.py and run.py time these.
EXCLUDED_INTERFACES = {"migrate", "move-store", "serve", "POST /v1/traces"}
