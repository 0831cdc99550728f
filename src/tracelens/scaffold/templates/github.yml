name: Agent evaluation

# There is no `paths` filter, so that no change to the agent can skip the gate.
on:
  pull_request:
  merge_group:
  workflow_dispatch:

permissions: {}

# A newer commit cancels the run of an older one, whose report would otherwise replace its own.
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  eval:
    runs-on: ubuntu-latest
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - uses: astral-sh/setup-uv@v10.3.2

      - name: Install the project, and Traceward unless the project depends on it
        run: |
          @install.sh@

      - name: Run the gate
        run: .venv/bin/tracelens run --config tracelens.yaml
        # env:
        #   OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}

      - name: Add the report to the job summary
        if: always()
        run: |
          if [ -f eval/results/report.md ]; then
            cat eval/results/report.md
          else
            echo "There is no report. The error is in the step that runs the gate."
          fi >> "$GITHUB_STEP_SUMMARY"

      - name: Keep the results
        if: always()
        uses: actions/upload-artifact@v7
        with:
          name: tracelens-results
          path: eval/results/
          if-no-files-found: ignore
          overwrite: true

  # A separate job, so that the project's code never runs with a token that can write.
  # A pull request from a fork gets no such token. Its report is in the job summary.
  comment:
    needs: eval
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v8
        continue-on-error: true # without a report, the comment says so
        with:
          name: tracelens-results
          path: eval/results/

      - name: Create or update the pull request's comment
        shell: bash
        env:
          TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          COMMIT: ${{ github.event.pull_request.head.sha }}
          RUN_URL: ${{ github.server_url }}/${{ github.repository }}/actions/runs/${{ github.run_id }}
        run: |
          @comment_body.sh@
          call_api() {
            curl --fail --silent --show-error --header "Authorization: Bearer $TOKEN" \
              "$GITHUB_API_URL/repos/$GITHUB_REPOSITORY/issues/$1" "${@:2}"
          }
          for page in $(seq 100); do
            comments=$(call_api "$NUMBER/comments?per_page=100&page=$page")
            id=$(jq --arg marker "$marker" \
              'first(.[] | select(.user.login == "github-actions[bot]" and (.body | startswith($marker)))).id' <<< "$comments")
            if [ -n "$id" ] || [ "$(jq length <<< "$comments")" -lt 100 ]; then break; fi
          done
          if [ -n "$id" ]; then
            call_api "comments/$id" --request PATCH --json @comment.json --output /dev/null
          else
            call_api "$NUMBER/comments" --json @comment.json --output /dev/null
          fi
