"""Runs an operator graph as a torch module, without the library that defined the network.

A graph is a JSON object with these keys:

- `version`: `GRAPH_VERSION`.
- `tensors`: the `shape`, `dtype` and `trainable` flag of each weight and constant, by name.
- `nodes`: in execution order, each with a `name`, an `operator`, `args` and `kwargs`. An argument is a JSON scalar, a
  list of arguments, `{"value": name}` for `images`, a tensor or an earlier node, `{"constant": name}` for a dtype,
  layout, memory format or non-finite float, or `{"device": "input"}` for the device of `images`.
- `outputs`: the `cut` and the `value` name of each feature map, in ascending order of cut.
"""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from divnas_tune.training.backbones.backbone import OperatorGraph
from divnas_tune.training.backbones.operators import DTYPES, decode_constant, resolve_operator

GRAPH_VERSION = 1
INPUT_NAME = "images"

# Steps store operator names, because ATen operators cannot be pickled.
_get_operator = functools.cache(resolve_operator)


class _Reference(NamedTuple):
    """An argument that is known only at run time."""

    name: str


_INPUT_DEVICE = _Reference("images.device")


class _Step(NamedTuple):
    """A validated node, with decoded arguments."""

    name: str
    operator: str
    args: list[Any]
    kwargs: dict[str, Any]
    expired_names: list[str]
    """The values that no later step and no output uses."""


class GraphModule(nn.Module):
    """Maps normalized images of shape (count, channels, height, width) to the feature map at each cut of `graph`.

    The weights are copies of `tensors`, or zeros for `load_state_dict` to fill. The module computes the network's
    evaluation-mode function in training mode too. An invalid `graph` raises ValueError.
    """

    def __init__(self, graph: OperatorGraph, tensors: Mapping[str, np.ndarray] | None = None) -> None:
        super().__init__()
        self.graph = copy.deepcopy(graph)
        self._steps: list[_Step] = []
        self._output_names: list[str] = []
        try:
            if graph["version"] != GRAPH_VERSION:
                raise ValueError(
                    f"its version is {graph['version']!r}, and this release reads version {GRAPH_VERSION}"
                )
            self._steps = _compile_steps(graph)
            self._output_names = [output["value"] for output in graph["outputs"]]
            for name, description in graph["tensors"].items():
                self._register_tensor(name, description, tensors)
        except ValueError as error:
            raise ValueError(f"The backbone's graph is invalid: {error}") from error
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            raise ValueError(f"The backbone's graph is malformed: {error!r}") from error

    def _register_tensor(
        self, name: str, description: Mapping[str, Any], tensors: Mapping[str, np.ndarray] | None
    ) -> None:
        shape, dtype = tuple(description["shape"]), DTYPES[description["dtype"]]
        memory_format = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        tensor = torch.empty(shape, dtype=dtype, memory_format=memory_format)
        if tensors is None:
            tensor.zero_()
        elif name not in tensors or tensors[name].shape != shape:
            raise ValueError(f"tensors has no array {name!r} of shape {shape}")
        else:
            tensor.copy_(torch.from_numpy(np.array(tensors[name])))
        if description["trainable"]:
            self.register_parameter(name, nn.Parameter(tensor))
        else:
            self.register_buffer(name, tensor)

    def forward(self, images: Tensor) -> list[Tensor]:
        if isinstance(images.shape[0], int) and images.shape[0] == 0:
            # A reshape cannot infer a dimension of an empty tensor.
            return [output[:0] for output in self.forward(images.new_zeros(1, *images.shape[1:]))]
        values: dict[str, Any] = {
            **self._parameters,
            **self._buffers,
            INPUT_NAME: images,
            _INPUT_DEVICE.name: images.device,
        }
        for step in self._steps:
            values[step.name] = _get_operator(step.operator)(
                *_bind_argument(step.args, values),
                **{key: _bind_argument(argument, values) for key, argument in step.kwargs.items()},
            )
            for name in step.expired_names:
                del values[name]
        return [values[name] for name in self._output_names]


def prune_graph(graph: OperatorGraph, cuts: Sequence[int]) -> OperatorGraph:
    """Return a copy of `graph` with only the outputs at `cuts`, and the nodes and tensors that they depend on."""
    available_cuts = [output["cut"] for output in graph["outputs"]]
    if not cuts or not set(cuts) <= set(available_cuts):
        raise ValueError(f"cuts must be one or more of {available_cuts}, got {list(cuts)}")
    outputs = [output for output in graph["outputs"] if output["cut"] in cuts]
    used_names = {output["value"] for output in outputs}
    for node in reversed(graph["nodes"]):
        if node["name"] in used_names:
            used_names.update(_iterate_inputs(node))
    return copy.deepcopy(
        {
            **graph,
            "tensors": {name: tensor for name, tensor in graph["tensors"].items() if name in used_names},
            "nodes": [node for node in graph["nodes"] if node["name"] in used_names],
            "outputs": outputs,
        }
    )


def _iterate_inputs(node: Mapping[str, Any]) -> Iterator[str]:
    """Yield the name of each value that `node` reads."""
    pending = [*node["args"], *node["kwargs"].values()]
    while pending:
        match pending.pop():
            case list(arguments):
                pending.extend(arguments)
            case {"value": name}:
                yield name


def _compile_steps(graph: OperatorGraph) -> list[_Step]:
    """Validate the nodes and outputs of `graph`, and return one step for each node."""
    defined_names = {INPUT_NAME}

    def define_name(name: str) -> None:
        if not name.isidentifier() or name in defined_names:
            raise ValueError(f"the name {name!r} is not a unique identifier")
        defined_names.add(name)

    for name in graph["tensors"]:
        define_name(name)
    steps = []
    last_readers: dict[str, _Step] = {}
    for node in graph["nodes"]:
        _check_signature(node)
        kwargs = {key: _decode_argument(argument) for key, argument in node["kwargs"].items()}
        step = _Step(node["name"], node["operator"], _decode_argument(node["args"]), kwargs, [])
        for name in _iterate_inputs(node):
            if name not in defined_names:
                raise ValueError(f"the node {step.name!r} reads the undefined value {name!r}")
            last_readers[name] = step
        define_name(step.name)
        steps.append(step)

    cuts = [output["cut"] for output in graph["outputs"]]
    if not cuts or not all(isinstance(cut, int) for cut in cuts) or cuts != sorted(set(cuts)):
        raise ValueError(f"the cuts must be one or more integers in ascending order, got {cuts}")
    for output in graph["outputs"]:
        if output["value"] not in defined_names:
            raise ValueError(f"the output {output['value']!r} is undefined")
        last_readers.pop(output["value"], None)
    for name, step in last_readers.items():
        step.expired_names.append(name)
    return steps


def _check_signature(node: Mapping[str, Any]) -> None:
    """Raise ValueError unless the operator of `node` is allowed, and has the parameters that `node` passes."""
    schema = getattr(_get_operator(node["operator"]), "_schema", None)
    args, kwargs = node["args"], node["kwargs"]
    if not isinstance(args, list):
        is_valid = False
    elif schema is None:
        is_valid = len(args) == 2 and not kwargs
    else:
        remaining = schema.arguments[len(args) :]
        is_valid = (
            len(args) <= sum(not parameter.kwarg_only for parameter in schema.arguments)
            and set(kwargs) <= {parameter.name for parameter in remaining}
            and all(parameter.has_default_value() or parameter.name in kwargs for parameter in remaining)
        )
    if not is_valid:
        raise ValueError(f"the arguments of the node {node['name']!r} do not match {node['operator']}")


def _decode_argument(argument: Any) -> Any:
    match argument:
        case None | bool() | int() | float() | str():
            return argument
        case list():
            return [_decode_argument(item) for item in argument]
        case {"value": str(name)}:
            return _Reference(name)
        case {"constant": str(name)}:
            return decode_constant(name)
        case {"device": "input"}:
            return _INPUT_DEVICE
    raise ValueError(f"the argument {argument!r} is not supported")


def _bind_argument(argument: Any, values: Mapping[str, Any]) -> Any:
    """Return the decoded `argument` with each reference replaced by its entry in `values`."""
    if isinstance(argument, _Reference):
        return values[argument.name]
    if isinstance(argument, list):
        return [_bind_argument(item, values) for item in argument]
    return argument
