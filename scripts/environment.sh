# shellcheck shell=bash
# Sourced by the other scripts. Makes .venv if it is missing or out of date, activates it, and sets $root.
# PYTHON names the interpreter that a new .venv is made from.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
# pip compiles nothing here. Without cached bytecode, every process would compile torch's modules again.
unset PYTHONDONTWRITEBYTECODE

# Runs a step unless its stamp is newer than all of its inputs.
when_stale() {
    local step=$1 stamp=$venv/.$1
    shift
    if [[ ! -e $stamp || -n $(cd "$root" && find "$@" -newer "$stamp") ]]; then
        "$step"
        touch "$stamp"
    fi
}

install_requirements() {
    echo "Installing the pinned requirements into $venv" >&2
    python -m pip install --quiet --no-compile -r "$root/requirements-dev.txt"
    python -m pip install --quiet --no-compile --no-deps -r "$root/requirements-triton.txt"
}

install_project() {
    echo "Installing attn-hal and compiling its C++" >&2
    python -m pip install --quiet --no-deps --no-build-isolation --editable "$root"
}

if [[ ! -x $venv/bin/pip ]]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10+ is needed: set PYTHON")'
    "${PYTHON:-python3}" -m venv "$venv"
fi
export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
when_stale install_requirements requirements-dev.txt requirements-triton.txt
when_stale install_project pyproject.toml setup.py fallbacks/native/csrc hal/fastpath/csrc
