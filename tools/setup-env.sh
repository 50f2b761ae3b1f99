# Sourced by the README's two commands. Makes .venv in the checkout, and builds and installs ggsmith there.
make_venv() {
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "error: ggsmith needs Python 3.11 or later as python3." >&2
        exit 1
    }
    [ -x .venv/bin/pip ] || python3 -m venv .venv
}

# $1 is the requirement: "." or ".[test]".
install_ggsmith() {
    make_venv
    echo "Building the engine and installing ggsmith in .venv ..." >&2
    .venv/bin/pip install --quiet --editable "$1" >&2
    PATH=$PWD/.venv/bin:$PATH
}
