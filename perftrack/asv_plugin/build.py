"""A commit's build and install steps, in an environment that borrows every dependency."""

import os
import shutil
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asv import util
from asv.console import log

from perftrack.project.build import build_commands, without_dependencies

if TYPE_CHECKING:
    from asv.environment import Environment as _Mixin
else:
    _Mixin = object  # asv would offer any subclass of its own as a type of environment

HOST_PATHS_FILE = "perftrack.pth"
# Left alone, pip would take a host's copy of the project for this commit.
_PIP_SETTINGS = {"PIP_IGNORE_INSTALLED": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}


class BuildSteps(_Mixin):
    """In place of asv's default steps, which need the network. A checkout without steps is used as it is."""

    @property
    def site_packages(self) -> Path:
        return Path(sysconfig.get_path("purelib", "venv", {"base": self._path}))

    def find_executable(self, executable: str) -> str:
        """asv looks in the environment alone, which holds neither make nor the host's cmake and ninja."""
        folders = [os.path.join(self._path, "bin"), *_host_folders()]
        found = shutil.which(executable, path=os.pathsep.join(folders))
        if found is None:
            log.error(message := f"{executable}: no such program")
            raise util.ProcessError([executable], 127, "", message)
        return found

    def run_executable(self, executable: str, args: list[str], **kwargs: Any) -> Any:
        if os.sep in executable:  # such as ./build.sh, which is the commit's
            executable = os.path.join(kwargs.get("cwd") or "", executable)
        return super().run_executable(executable, args, **kwargs)

    def _uninstall_project(self) -> None:
        self._set_installed_commit_hash(None)
        self._run_steps(self._uninstall_command, self._env_dir)
        # Whatever its name, nothing of the last commit may stay.
        for path in self.site_packages.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != HOST_PATHS_FILE:
                path.unlink()

    def _build_project(self, repo: Any, commit_hash: str, build_dir: str) -> None:
        if commands := build_commands(self._build_command, self._install_command, Path(build_dir)):
            log.info(f"Building {commit_hash[:8]} for {self.name}")
            dist = Path(build_dir, "dist")
            committed = set(dist.glob("*.whl"))
            self._run_steps(without_dependencies(commands, "wheel"), build_dir)
            if not self._install_command and not any(self._cache_dir.glob("*.whl")):
                for wheel in set(dist.glob("*.whl")) - committed:
                    shutil.copy(wheel, self._cache_dir)

    def _install_project(self, repo: Any, commit_hash: str, build_dir: str) -> None:
        if self._install_command:
            self._run_steps(without_dependencies(self._install_command, "install"), build_dir, _PIP_SETTINGS)
        elif wheels := sorted(map(str, self._cache_dir.glob("*.whl"))):
            command = ["-m", "pip", "install", "--no-deps", "--no-index", *wheels]
            self.run_executable("python", command, cwd=self._path, env={**os.environ, **_PIP_SETTINGS})
        else:
            # Built in place. asv would skip a cached build next time, though the checkout is clean again.
            self._cache.create_cache_dir(commit_hash)

    def _run_steps(self, commands: Any, folder: str, settings: dict[str, str] | None = None) -> None:
        variables = {"PATH": os.pathsep.join(_host_folders()), **(settings or {}), **self.build_env_vars}
        self._interpolate_and_run_commands(commands, default_cwd=folder, extra_env=variables)

    @property
    def _cache_dir(self) -> Path:
        return Path(self._global_env_vars["ASV_BUILD_CACHE_DIR"])


def _host_folders() -> list[str]:
    return [*os.get_exec_path(), sysconfig.get_path("scripts")]
