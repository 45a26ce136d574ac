"""Decides which commands build and install a commit."""

import re
from pathlib import Path
from typing import Any

# An extension must be compiled against the torch that will load it, so the build is not isolated.
_MAKE_WHEEL = "python -m pip wheel --no-index --no-build-isolation -w {build_cache_dir} {build_dir}"
_SIGNS_OF_A_BUILD = {
    "setup.py": r"^[^#\n]*\b(ext_modules|cmdclass|cffi_modules|rust_extensions|skbuild)\b",
    "pyproject.toml": r"^[^#\n]*(build-backend\s*=\s*.(scikit_build|mesonpy|maturin)|ext-modules|\.cmdclass)",
}


def has_steps(conf: Any, project: Path) -> bool:
    """Whether the project is built or installed before it is imported."""
    return bool(conf.install_command or build_commands(conf.build_command, conf.install_command, project))


def build_commands(build: Any, install: Any, project: Path) -> Any:
    """The configured ones, or else a wheel build if the project or its install command needs one."""
    if build is not None:
        return build
    wanted = re.search(r"\{(wheel_file|build_cache_dir)\}", str(install)) if install else needs_build(project)
    return [_MAKE_WHEEL] if wanted else []


def without_dependencies(commands: Any, pip_action: str) -> list[str]:
    """Stops pip from fetching another torch. Setting PIP_NO_DEPS instead would break isolated builds."""
    listed = [commands] if isinstance(commands, str) else commands
    return [re.sub(rf"pip3? +{pip_action}\b", r"\g<0> --no-deps", command) for command in listed]


def needs_build(project: Path) -> bool:
    """Whether its packaging compiles or generates something, so that the sources alone do not run."""
    return any(
        re.search(sign, (project / name).read_text(errors="replace"), re.MULTILINE)
        for name, sign in _SIGNS_OF_A_BUILD.items()
        if (project / name).is_file()
    )


def failure_cause(output: str) -> str:
    """The first line that names an error. pip's last lines say only that a subprocess failed."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    causes = [line for line in lines if re.search(r"\w+Error: |\berror: (?!subprocess-exited)", line)]
    return (causes[:1] or lines[-1:] or [""])[0][:300]
