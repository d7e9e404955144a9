"""A Python function as C and Fortran see it, which is read from its signature."""

import inspect
import struct
from collections.abc import Callable
from typing import Any

from smm._bindings.kinds import FLAGS, Argument, Elements, Integers, Parameter, Switch


class Function:
    """Each parameter is annotated with its kind. Those with a default are optional in Fortran."""

    def __init__(self, run: Callable[..., None]) -> None:
        self.run, self.name = run, run.__name__.removesuffix("_")
        self.description = inspect.cleandoc(run.__doc__ or "")
        self.parameters = [
            Parameter(name, x.annotation.__metadata__[0], x.default is not x.empty, x.default)
            for name, x in inspect.signature(run).parameters.items()
        ]
        self.switches = [each.name for each in self.parameters if isinstance(each.kind, Switch)]
        self.flags = sum(FLAGS[name] for name in self.switches)
        self.is_generic = any(isinstance(each.kind, Elements) for each in self.parameters)

        merged: dict[str, list[Argument]] = {}
        for parameter in self.parameters:
            for argument in parameter.kind.arguments(parameter):
                merged.setdefault(argument.name, []).append(argument)
        self.arguments = [first for first, *_ in merged.values()]
        counted = {x.kind.count for x in self.parameters if isinstance(x.kind, Integers)}
        self.counts = [each for each in self.arguments if each.name in counted]
        """Fortran takes each from the first array that has it, and holds the others to it."""
        self.actuals = [
            name if name in counted else " + ".join(each.actual for each in shared)
            for name, shared in merged.items()
        ]
        """What Fortran passes. The flags are a sum."""
        self.layout = struct.Struct("".join(each.code for each in self.arguments))
        """Of the struct in which C passes its arguments on."""

    def unpack(self, arguments: bytes) -> dict[str, Any]:
        names = (each.name for each in self.arguments)
        return dict(zip(names, self.layout.unpack(arguments), strict=True))
