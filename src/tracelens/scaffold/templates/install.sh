[ -f .python-version ] || echo @PYTHON_VERSION@ > .python-version # the machine's own Python may be too old
if [ -f uv.lock ]; then
  uv sync --frozen
else
  uv venv
  if [ -f requirements.txt ]; then
    uv pip install -r requirements.txt
  elif grep -qs '^\[project\]' pyproject.toml; then
    uv pip install -r pyproject.toml
  fi
fi
if ! uv pip show --quiet traceward; then
  uv pip uninstall --quiet tracelens # another project, with the same import name
  uv pip install @REQUIREMENT@
fi
