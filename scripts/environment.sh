# Sourced by the scripts beside it. `set_up REQUIREMENT` installs the checkout into .venv, and
# installs it again only when pyproject.toml has changed. PYTHON picks the interpreter.
set -eu
cd "$(dirname "$0")/.."

set_up() {
    python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tilefit needs Python 3.11 or later")'
    [ -x .venv/bin/pip ] || "$python" -m venv .venv
    stamp=".venv/installed $1"
    if ! cmp -s pyproject.toml "$stamp"; then
        .venv/bin/python -m pip install --quiet --editable "$1"
        cp pyproject.toml "$stamp"
    fi
    PATH="$PWD/.venv/bin:$PATH"
}
