# Sourced by the other scripts. Tools go under target/tools and onto PATH; nothing is installed system-wide.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
tools="$PWD/target/tools"
export VIRTUAL_ENV="$tools/venv" PATH="$tools/venv/bin:$PATH"
# Otherwise each new process may compile PyTorch's modules again.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX="$tools/bytecode"

# need_group GROUP: a dependency group of pyproject.toml.
need_group() {
    if [ ! -x "$VIRTUAL_ENV/bin/uv" ]; then
        python3 -m venv "$VIRTUAL_ENV"
        python -m pip install --quiet uv
    fi
    uv pip install --quiet --group "$1"
}

# need_python GROUP PROFILE: the same, and this package, built from the checkout into target/tools/wheel.
need_python() {
    need_group "$1"
    rm -rf "$tools/wheel"
    maturin build --profile "$2" --locked --compatibility linux --out "$tools/wheel"
    uv pip install --quiet --reinstall "$tools"/wheel/*.whl
}

# from_conda_forge FOLDER PACKAGE...
from_conda_forge() {
    for conda in micromamba mamba conda; do
        if command -v "$conda" >/dev/null; then
            "$conda" create --quiet --yes --prefix "$tools/$1" --override-channels --channel conda-forge "${@:2}"
            return
        fi
    done
    echo "error: ${*: -1} is needed. Install it, or install micromamba or conda so that it can be fetched." >&2
    return 1
}

# need_program PROGRAM PACKAGE: finds it on PATH, or else installs it.
need_program() {
    PATH="$PATH:$tools/$2/bin"
    command -v "$1" >/dev/null || from_conda_forge "$2" "$2"
}

# need_registry: finds Distribution's server on PATH, or else unpacks Debian's package, which starts no service.
need_registry() {
    PATH="$PATH:$tools/registry/usr/bin"
    command -v docker-registry >/dev/null && return
    if ! command -v apt-get >/dev/null; then
        echo "error: an OCI registry is needed. Put Distribution's server on PATH as docker-registry." >&2
        return 1
    fi
    # With lists of its own, apt needs no root.
    local apt=(apt-get -qq -o "Dir::State::Lists=$tools/registry/lists" -o Dir::Cache= -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$tools/registry/lists/partial"
    (cd "$tools/registry" && "${apt[@]}" update && "${apt[@]}" download docker-registry && dpkg -x ./*.deb .)
}
