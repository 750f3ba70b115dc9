"""Make a double answer only to what the real bindings have, and only with arguments that they take."""

import re

try:
    import tensorrt_bindings as real

    VERSION, HIDDEN = real.__version__, ()
except ImportError:  # TensorRT-RTX's bindings are TensorRT 11's, and a little more
    import tensorrt_rtx as real

    VERSION, HIDDEN = "11.0.0", ("ComputeCapability",)

_PYTHON_TYPES = {"str": str, "bool": bool, "int": int, "typing.SupportsInt": int, "tuple": tuple, "list": list}


def _fits(argument, annotation):
    if annotation in _PYTHON_TYPES:
        return isinstance(argument, _PYTHON_TYPES[annotation])
    kind = getattr(real, annotation.rpartition(".")[2], None)
    if kind is real.Dims:
        return isinstance(argument, list | tuple)
    return not isinstance(kind, type) or isinstance(argument, kind) or type(argument).__name__ == kind.__name__


def check_call(function, name, arguments):
    """pybind11 starts a docstring with the signature, once for each overload."""
    for signature in re.findall(rf"^(?:\d+\. )?(?:{name})?\((\w+: .*)\) ->", function.__doc__, re.MULTILINE):
        parameters = re.findall(r"(?:^|, )\w+: ([^,=]+?)( = [^,]+)?(?=, \w+: |$)", signature)[1:]
        least = sum(not default for _, default in parameters)
        if least <= len(arguments) <= len(parameters) and all(map(_fits, arguments, (kind for kind, _ in parameters))):
            return
    raise TypeError(f"TensorRT {VERSION} has no {name} that takes {arguments}")


class Mirror:
    """A subclass is named like the real class. Names with an underscore in front are the double's own."""

    def __getattribute__(self, name):
        if name.startswith("_"):
            return object.__getattribute__(self, name)
        theirs, ours = getattr(getattr(real, type(self).__name__), name), object.__getattribute__(self, name)
        if isinstance(theirs, property):
            return ours

        def checked(*arguments):
            check_call(theirs, name, arguments)
            return ours(*arguments)

        return checked

    def __setattr__(self, name, value):
        if not name.startswith("_"):
            check_call(getattr(getattr(real, type(self).__name__), name).fset, name, [value])
        object.__setattr__(self, name, value)

    def _has(self, **attributes):
        vars(self).update(attributes)
        return self
