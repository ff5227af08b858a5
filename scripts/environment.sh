# Sourced by the other scripts. Creates or reuses .venv, with the extras named in $1, and puts it on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python$(cat "$root/.python-version")}
is_new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null; }
if [ ! -x "$root/.venv/bin/pip" ]; then
  if ! is_new_enough "$python"; then
    echo "divnas-tune needs Python 3.14, and $python is not that; name it, as in PYTHON=/path/to/python $0" >&2
    exit 1
  fi
  "$python" -m venv "$root/.venv"
elif ! is_new_enough "$root/.venv/bin/python"; then
  echo "$root/.venv has a Python older than 3.14; remove that directory, and run this again" >&2
  exit 1
fi
stamp="$root/.venv/installed-${1:-base}"
expected_checksum=$(cksum <"$root/pyproject.toml")
# An install with extras holds the base too.
if ! grep -qsxF "$expected_checksum" "$root/.venv/installed-"${1:-*}; then
  echo "Installing into .venv. With torch, that takes a few minutes and about 6 GB." >&2
  log="$root/.venv/install.log"
  "$root/.venv/bin/pip" install --editable "$root${1:+[$1]}" >"$log" 2>&1 ||
    { tail -n 30 "$log" >&2; exit 1; }
  echo "$expected_checksum" >"$stamp"
fi
export PATH="$root/.venv/bin:$PATH"
