"""Loading the library into a program that was built without it."""

from pathlib import Path

import encoding_ops
from installations import ABI, CXX, torch_prefix
from support import failure_of, needs_torchscript, run


@needs_torchscript
def test_preload_and_dlopen_register_the_operators(scripts, tmp_path):
    torch, program = torch_prefix(), tmp_path / "other_server"
    flags = ["-std=c++20", f"-D_GLIBCXX_USE_CXX11_ABI={ABI}", f"-I{torch}/include"]
    libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10", "-ldl"]
    run(CXX, *flags, Path(__file__).with_name("other_server.cpp"), *libraries, "-o", program)

    model, library = scripts["correlate"], encoding_ops.library_path()
    assert "Unknown builtin op: encoding::correlation" in failure_of(program, model)
    assert run(program, model, LD_PRELOAD=library) == "3"
    assert run(program, model, library) == "3"
