"""How a package with a build for each torch chooses one. scripts/test-wheel tries the real one."""

import json
import shutil
import sys

import pytest
import torch

from installations import ABI, TORCH, TORCH_MINOR, assert_client_works

PATHS = """
import torch, encoding_ops
print(torch.ops.encoding.moments(torch.tensor([[1.0], [3.0]]))[0].item())
print(encoding_ops.library_path(), encoding_ops.cmake_prefix_path(), sep="\\n")
"""


def add_unloadable_build(package, name):
    other = shutil.copytree(package.prefix, package.folder / "builds" / name, dirs_exist_ok=True)
    (other / "lib/libencoding_ops.so").write_bytes(b"")
    return other


def test_import_takes_the_build_for_this_torch_and_abi(package):
    package.lay_out_as_release_wheel()
    for name in (f"torch{TORCH_MINOR}-abi{1 - ABI}", f"torch{TORCH_MINOR}0-abi{ABI}"):
        add_unloadable_build(package, name)
    printed = package.python("-c", PATHS).stdout.splitlines()
    assert printed == ["2.0", str(package.library), str(package.prefix)]


@pytest.mark.parametrize("name", [f"torch2.99-abi{ABI}", f"torch{TORCH_MINOR}-abi{1 - ABI}"])
def test_a_torch_without_a_build_gets_one_error_with_the_command(package, name):
    package.lay_out_as_release_wheel(name)
    error = package.python("-c", "import encoding_ops").stderr
    assert error.count("Error") == 2  # the line that raises it, and the error
    reason, command = error.partition("\nImportError: ")[2].splitlines()
    assert f"no library for torch {torch.__version__} with C++11 ABI {ABI}" in reason
    assert command.startswith(f"  {sys.executable} -m pip install --force-reinstall --no-deps")

    findings = json.loads(package.python("-m", "encoding_ops", "doctor", "--json").stdout)
    assert findings["built"] is None
    assert findings["checks"] == [{"name": "import", "ok": False, "error": f"{reason}\n{command}"}]


def test_without_torch_any_version_will_do(package):
    package.lay_out_as_release_wheel()
    package.hide_torch()
    assert package.python("-c", "import encoding_ops").stderr.endswith(" -m pip install torch\n")


def test_a_cmake_project_follows_a_change_of_torch(package, tmp_path):
    """Its cache still names the build for the torch before."""
    package.lay_out_as_release_wheel()
    former = add_unloadable_build(package, f"torch2.5-abi{ABI}") / "lib/cmake/EncodingOps"
    config = former / "EncodingOpsConfig.cmake"
    text = config.read_text()
    assert f'STREQUAL "{TORCH_MINOR}"' in text
    config.write_text(text.replace(f'STREQUAL "{TORCH_MINOR}"', 'STREQUAL "2.5"'))
    # A build that pip made would look for torch beside the folder that it was moved from.
    options = f"-DEncodingOps_DIR={former}", f"-DLibtorch_ROOT={TORCH}"
    assert_client_works(tmp_path / "client", *options)
