"""A call of an operator as a value, for tests to change one argument at a time.

Its tensors stay on the CPU, and are only copied to a GPU and back. So compute-sanitizer has none
of torch's kernels to check.
"""

import re
from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from operator_table import OPERATORS

each_operator = pytest.mark.parametrize("name", OPERATORS)


def _copied(tensor, device):
    """With the same strides, and the same surroundings in memory."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    storage = tensor.detach().as_strided([count], [1], 0).to(device, copy=True)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@dataclass(frozen=True)
class Call:
    op: torch._ops.OpOverload
    arguments: dict  # all of the schema's, by name

    @classmethod
    def of(cls, op, positional=(), keywords=None):
        """Keywords that the schema lacks are left out."""
        schema = op._schema.arguments
        given = dict(zip((a.name for a in schema), positional, strict=False)) | (keywords or {})
        arguments = {a.name: given.get(a.name, a.default_value) for a in schema}
        return cls(op, arguments)

    @property
    def name(self):
        return self.op._schema.name.partition("::")[2]

    @property
    def overwritten(self):
        return [a.name for a in self.op._schema.arguments if a.alias_info and a.alias_info.is_write]

    @property
    def tensors(self):
        """By the names that errors give them, such as features[1]."""
        found = {}
        for key, value in self.arguments.items():
            if isinstance(value, torch.Tensor):
                found[key] = value
            elif isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
                found |= {f"{key}[{index}]": member for index, member in enumerate(value)}
        return found

    def with_(self, changes):
        arguments = dict(self.arguments)
        for key, value in changes.items():
            name, _, index = key.rstrip("]").partition("[")
            if index:
                arguments[name] = list(arguments[name])
                arguments[name][int(index)] = value
            else:
                arguments[name] = value
        return replace(self, arguments=arguments)

    def map(self, change):
        return self.with_({key: change(tensor) for key, tensor in self.tensors.items()})

    def on(self, device):
        if device == "meta":
            return self.map(lambda t: t.new_empty_strided(t.shape, t.stride(), device=device))
        return self.map(lambda tensor: _copied(tensor, device))

    def run(self, device):
        """The results that are defined, then the overwritten arguments. `self` stays as it is."""
        call = self.on(device)
        returned = self.op(*call.arguments.values())
        results = [*returned] if isinstance(returned, tuple | list) else [returned]
        if self.name == "_softsplat" and call.arguments["mode"] == "soft" and device == "cuda":
            results[1][:, 1].nan_to_num_(0)  # the maximum of a place where nothing lands
        results += [call.arguments[key] for key in self.overwritten]
        results = [result for result in results if result is not None]
        return results if device == "meta" else [result.cpu() for result in results]

    def attempt(self, device):
        """The results, or None if the call is refused with a proper error."""
        try:
            return self.run(device)
        except RuntimeError as error:
            if not self.is_named_in(error):
                raise AssertionError(f"{self} raised: {error}") from None
        return None

    def is_named_in(self, error):
        """An inner operator may report under the name of the public one that it serves."""
        match = re.match(r"(\w+): expected (.+?) to be .+, got .+", str(error))
        if match is None or match[1] not in OPERATORS:
            return False
        blamed = set(re.findall(r"\w+", match[2]))
        is_ours = match[1] == self.name or self.name.startswith("_")
        return is_ours and not blamed.isdisjoint([*self.arguments, "output"])

    def __str__(self):
        shown = self.map(lambda tensor: f"{tensor.dtype}{list(tensor.shape)}").arguments
        return f"{self.name}({', '.join(f'{key}={value}' for key, value in shown.items())})"


class OursOn(TorchDispatchMode):
    """Runs this library's operators on `device`, while their callers see only CPU tensors."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "encoding" or tree_leaves(args)[0].is_meta:
            return op(*args, **kwargs or {})
        given = Call.of(op, args, kwargs)
        moved = given.on(self.device)
        results = op(*moved.arguments.values())
        for key in given.tensors.keys() & given.overwritten:
            given.arguments[key].copy_(moved.arguments[key].cpu())
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


def assert_like_meta(call, device):
    """The call is properly refused, or has the results that its Meta kernel promises compilers."""
    results = call.attempt(device)
    if results is not None and call.name != "nms":
        promised = [(result.shape, result.dtype) for result in call.run("meta")]
        assert [(result.shape, result.dtype) for result in results] == promised, str(call)
    return results
