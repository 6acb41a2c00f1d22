"""scikit-build-core's hooks, made to build for the torch that will load the library.

torch is no build requirement: an isolated build would fetch its own, and the wheel would then
replace the user's. It becomes one only if there is no torch to build for.
"""

import platform
import sys
from functools import partial
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

from target_torch import find_torch, require_torch

__all__ = ["build_sdist", "get_requires_for_build_sdist"]

Settings = dict[str, list[str] | str] | None
ANY_TORCH = "torch>=2.6"


def _requirements(hook: str, config_settings: Settings = None) -> list[str]:
    if platform.system() != "Linux":  # before torch is downloaded for nothing
        sys.exit(f"encoding-ops: Linux only, but this build is for {platform.system()}.")
    tools: list[str] = getattr(build, hook)(config_settings)
    return tools if find_torch() else [*tools, ANY_TORCH]


def _call_for_torch(
    hook: str, directory: str, config_settings: Settings = None, *rest: str, **keywords: str
) -> str:
    torch = require_torch()
    settings = {
        "cmake.define.Libtorch_ROOT": torch.folder,
        "wheel.build-tag": f"0torch{torch.minor}",  # so that the file's name says it too
        **(config_settings or {}),
    }
    name: str = getattr(build, hook)(directory, settings, *rest, **keywords)
    return name


get_requires_for_build_wheel = partial(_requirements, "get_requires_for_build_wheel")
get_requires_for_build_editable = partial(_requirements, "get_requires_for_build_editable")
prepare_metadata_for_build_wheel = partial(_call_for_torch, "prepare_metadata_for_build_wheel")
prepare_metadata_for_build_editable = partial(
    _call_for_torch, "prepare_metadata_for_build_editable"
)
build_wheel = partial(_call_for_torch, "build_wheel")
build_editable = partial(_call_for_torch, "build_editable")


class TorchRequirement:
    """The metadata provider: an sdist takes any torch, and a wheel the minor version it is for."""

    def build_state(self, state: str) -> None:
        self.is_sdist = state == "sdist"

    def dynamic_metadata(self, settings: object, project: object) -> dict[str, Any]:
        wanted = ANY_TORCH if self.is_sdist else f"torch=={require_torch().minor}.*"
        return {"dependencies": [wanted]}

    def dynamic_wheel(self, settings: object) -> dict[str, bool]:
        return {"dependencies": True}
