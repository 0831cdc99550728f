# There is no `changes` filter, so that no change to the agent can skip the gate.
# If your config has `stages`, it must list test. If it has `workflow: rules`, they must allow merge request pipelines.
agent-eval:
  image: python:@PYTHON_VERSION@
  interruptible: true
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event" || $CI_PIPELINE_SOURCE == "web"
  before_script: # replaces the default one, which is for other images
    - pip install --quiet uv
  script:
    - |
      @install.sh@
    - .venv/bin/tracelens run --config tracelens.yaml --junit eval/results/junit.xml
  artifacts:
    when: always
    paths: [eval/results/]
    reports:
      junit: eval/results/junit.xml

# A job token cannot comment. Set TRACELENS_COMMENT_TOKEN to a project access token with the Reporter role and the api
# scope, masked and limited to the environment tracelens-comment, so that the project's code never runs with it.
# A pipeline in a fork has no such variable. Its report is in the artifacts.
agent-eval-comment:
  image: alpine:3
  interruptible: true
  needs: [agent-eval]
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
      when: always
  environment:
    name: tracelens-comment
    action: access
  variables:
    GIT_STRATEGY: none
    COMMIT: $CI_COMMIT_SHA
    RUN_URL: $CI_PIPELINE_URL
  before_script:
    - apk add --quiet curl jq
  script:
    - |
      if [ -z "$TRACELENS_COMMENT_TOKEN" ]; then
        echo "TRACELENS_COMMENT_TOKEN is not set, so the report is only in the artifacts."
        exit 0
      fi
      # GitLab runs a line that starts with a slash as a quick action.
      [ ! -f eval/results/report.md ] || sed -i 's|^/| /|' eval/results/report.md
      @comment_body.sh@
      call_api() {
        path=$1
        shift
        curl --fail --silent --show-error --header "PRIVATE-TOKEN: $TRACELENS_COMMENT_TOKEN" "$CI_API_V4_URL/$path" "$@"
      }
      notes="projects/$CI_MERGE_REQUEST_PROJECT_ID/merge_requests/$CI_MERGE_REQUEST_IID/notes"
      call_api user --output user.json
      for page in $(seq 100); do
        call_api "$notes?per_page=100&page=$page" --output notes.json
        id=$(jq --arg marker "$marker" --slurpfile user user.json \
          'first(.[] | select(.author.id == $user[0].id and (.body | startswith($marker)))).id' notes.json)
        if [ -n "$id" ] || [ "$(jq length notes.json)" -lt 100 ]; then break; fi
      done
      if [ -n "$id" ]; then
        call_api "$notes/$id" --request PUT --json @comment.json --output /dev/null
      else
        call_api "$notes" --json @comment.json --output /dev/null
      fi
