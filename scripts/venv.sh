# Sourced by the other scripts, from the repository root: `make_venv EXTRAS` leaves .venv ready and on PATH.
# Set PYTHON to choose the interpreter. A torch that it already has is reused.

has_package() {
    "$1" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$2"
}

make_venv() {
    local extras=$1 host=${PYTHON:-python3} python=.venv/bin/python
    local stamp=.venv/installed-${extras//,/-}
    if [ ! -x $python ]; then
        "$host" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "perfkernels needs Python 3.11 or later")'
        "$host" -m venv .venv
        if has_package "$host" torch; then
            # --system-site-packages would miss a torch that lives in another virtual environment.
            "$host" -c 'import os, sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")
import importlib.util; print(os.path.dirname(os.path.dirname(importlib.util.find_spec("torch").origin)))' \
                > "$($python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/host-packages.pth"
        fi
    fi
    if ! cmp -s pyproject.toml "$stamp"; then
        has_package $python torch || $python -m pip install torch==2.13.0
        # A CUDA build of torch brings its own Triton; a CPU build gets the one that torch 2.13 pairs with.
        has_package $python triton || [ "$(uname)" != Linux ] || $python -m pip install triton==3.7.1
        $python -m pip install --quiet --editable ".[$extras]"
        # pip makes no command in .venv for a tool that it finds among the host's packages.
        local tool version
        for tool in asv:asv ruff:ruff mypy:mypy import-linter:lint-imports; do
            [ ! -e ".venv/bin/${tool#*:}" ] || continue
            version=$($python -m pip show "${tool%:*}" 2> /dev/null | sed -n 's/^Version: //p') || true
            [ -n "$version" ] || continue
            $python -m pip install --quiet --ignore-installed --no-deps "${tool%:*}==$version"
        done
        cp pyproject.toml "$stamp"
    fi
    export PATH="$PWD/.venv/bin:$PATH"
}
