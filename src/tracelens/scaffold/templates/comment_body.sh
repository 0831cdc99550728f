marker='<!-- tracelens report -->'
[ -f eval/results/report.md ] || { mkdir -p eval/results; echo "The gate wrote no report." > eval/results/report.md; }
jq --raw-input --slurp --arg marker "$marker" --arg footer "Commit $COMMIT. [Full results]($RUN_URL)" \
  '{body: [$marker, .[:60000], if length > 60000 then "The report is truncated." else "" end, $footer] | join("\n\n")}' \
  eval/results/report.md > comment.json
