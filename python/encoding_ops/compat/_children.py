"""Carries the hook into the processes that multiprocessing starts afresh.

Such a child unpickles its preparation data, imports the parent's main module, and only then
unpickles its task. That module has the old imports, so the hook travels in the preparation data.
"""

import functools
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import spawn
from typing import Any

from encoding_ops import _run
from encoding_ops.compat import _hook, _project_finder, install
from encoding_ops.compat._project import Project


@dataclass
class _CallWhenUnpickled:
    function: Callable[..., object]
    arguments: tuple[object, ...] = ()

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.function, self.arguments


def _steps_to_enter(project: Project, data: dict[str, Any]) -> list[_CallWhenUnpickled]:
    steps = [_CallWhenUnpickled(_project_finder.install, (project,))]
    # multiprocessing would compile the script itself, with nothing restored.
    if script := data.pop("init_main_from_path", None):
        rest = {key: value for key, value in data.items() if key != "encoding_ops.compat"}
        steps.append(_CallWhenUnpickled(spawn.prepare, (rest,)))
        steps.append(_CallWhenUnpickled(_run.import_main_in_child, (script, project)))
    return steps


@functools.cache
def pass_on_the_hook() -> None:
    get_preparation_data = spawn.get_preparation_data

    def with_the_hook(name: str) -> dict[str, Any]:
        data = get_preparation_data(name)
        generation = _hook.FINDER.chosen_generation
        data["encoding_ops.compat"] = [
            _CallWhenUnpickled(spawn.prepare, ({"sys_path": data["sys_path"]},)),  # to find us
            _CallWhenUnpickled(functools.partial(install, encoding_generation=generation)),
        ]
        if project := _hook.FINDER.project:
            data["encoding_ops.compat"] += _steps_to_enter(project, data)
        return data

    spawn.get_preparation_data = with_the_hook
    # By default a fork server may preload the main module, before it has seen any such data.
    multiprocessing.set_forkserver_preload(["encoding_ops"])
