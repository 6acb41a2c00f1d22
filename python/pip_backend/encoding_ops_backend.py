"""scikit-build-core's hooks, made to build for the torch that will load the library.

torch is no build requirement, since an isolated build would fetch the newest, whatever the user has
or is about to install. And no wheel pins torch, since pip would then replace the user's to suit a
wheel from its cache.
"""

import os
import platform
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

from target_torch import find_torch

__all__ = ["build_sdist", "get_requires_for_build_sdist"]

Settings = dict[str, list[str] | str] | None
# Set by scripts/wheel, which has compiled everything for the release wheel into that folder.
PREBUILT = os.environ.get("ENCODING_OPS_BUILDS")


def _settings(given: Settings) -> Settings:
    if platform.system() != "Linux":
        sys.exit(f"encoding-ops: Linux only, but this build is for {platform.system()}.")
    ours = (
        {
            "wheel.cmake": "false",
            "wheel.platlib": "true",
            f"wheel.force-include.{os.path.relpath(PREBUILT)}": "encoding_ops/builds",
        }
        if PREBUILT
        else {"cmake.define.Libtorch_ROOT": find_torch().folder}
    )
    return {**ours, **(given or {})}


def _requirements(hook: str, config_settings: Settings = None) -> list[str]:
    tools: list[str] = getattr(build, hook)(_settings(config_settings))
    return tools


def _call(
    hook: str, directory: str, config_settings: Settings = None, *rest: str, **keywords: str
) -> str:
    name: str = getattr(build, hook)(directory, _settings(config_settings), *rest, **keywords)
    return name


get_requires_for_build_wheel = partial(_requirements, "get_requires_for_build_wheel")
get_requires_for_build_editable = partial(_requirements, "get_requires_for_build_editable")
prepare_metadata_for_build_wheel = partial(_call, "prepare_metadata_for_build_wheel")
prepare_metadata_for_build_editable = partial(_call, "prepare_metadata_for_build_editable")
build_wheel = partial(_call, "build_wheel")
build_editable = partial(_call, "build_editable")


class Version:
    """The metadata provider. A wheel for one torch says so in its version: 0.2.0+torch2.11."""

    def build_state(self, state: str) -> None:
        # pip discards an sdist whose wheel has another version.
        self.is_plain = state == "sdist" or Path("PKG-INFO").exists() or bool(PREBUILT)

    def dynamic_metadata(self, settings: object, project: object) -> dict[str, Any]:
        (release,) = re.findall(r"EncodingOps VERSION (\S+)", Path("CMakeLists.txt").read_text())
        return {"version": release if self.is_plain else f"{release}+torch{find_torch().minor}"}
