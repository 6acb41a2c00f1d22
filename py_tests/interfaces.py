"""What users' models and programs name, as one line for each thing."""

import inspect
import re
from pathlib import Path

import torch

import encoding_ops
from encoding_ops import compat, functional, nn, serving
from support import ROOT

RELEASED = Path(__file__).with_name("released")


def schemas():
    return {str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("encoding::")}


def _signature(function):
    """Without annotations, which no call depends on."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def _is_our_public_method(name, method):
    is_torchs = name != "forward" and hasattr(torch.nn.Module, name)
    is_public = name == "__init__" or not (name.startswith("_") or is_torchs)
    return is_public and method.__module__.startswith("encoding_ops")


def _members_of(module):
    lines = set()
    for name in module.__all__:
        member, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isclass(member):
            for method_name, method in inspect.getmembers(member, inspect.isfunction):
                if _is_our_public_method(method_name, method):
                    lines.add(f"{path}.{method_name}{_signature(method)}")
        elif callable(member):
            lines.add(f"{path}{_signature(member)}")
    return lines


def python_api():
    modules = [encoding_ops, compat, functional, nn, serving]
    return {line for module in modules for line in _members_of(module)}


def cpp_api():
    """A struct is one line, since programs may fill it in order."""
    headers = "".join(path.read_text() for path in ROOT.glob("ops/include/encoding_ops/*.h"))
    code = " ".join(re.sub(r"//.*|#.*", "", headers).split()).replace("( ", "(")
    return {*re.findall(r"ENCODING_OPS_API (.*?;)", code), *re.findall(r"struct .*? };", code)}


INTERFACES = {"schemas.txt": schemas, "python_api.txt": python_api, "cpp_api.txt": cpp_api}


def pinned(file):
    lines = (RELEASED / file).read_text().splitlines()
    if file == "schemas.txt":  # as this torch prints them
        return {str(torch._C.parse_schema(line)) for line in lines}
    return set(lines)
