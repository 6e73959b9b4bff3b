#!/bin/sh
# Print the path of an interpreter for the first of the given Python versions that this machine has, or nothing.
#
#     tools/find_python.sh 3.13 3.12
#
# It is a shell script because under pyenv `python3` itself fails where the version in .python-version is missing.

candidates() {
    command -v "python$1"
    if command -v pyenv >/dev/null; then
        pyenv whence --path "python$1" | sort -rV
    fi
    if command -v uv >/dev/null; then
        uv python find --no-project --system "$1"
    fi
}

for version in "$@"; do
    # Each candidate is run, since a pyenv shim is on PATH even when its version is not selected.
    found=$(candidates "$version" 2>/dev/null | while read -r python; do
        "$python" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null && break
    done)
    if [ -n "$found" ]; then
        echo "$found"
        break
    fi
done
