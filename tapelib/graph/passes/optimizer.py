"""Choosing the passes for a body, users' own among them, and running them in order."""

import re
import warnings
from collections.abc import Callable
from typing import Any, Self

from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.graph.ir.body import Body, Node, bodies_in, per_body, with_bodies
from tapelib.graph.ir.rewriter import Rewrite, Rewriter, changed_to
from tapelib.graph.passes.algebra import algebra
from tapelib.graph.passes.flags import Flag, Flags, Passes, checked_flags
from tapelib.graph.passes.pruning import CommonSubexpressions, ConstantFolding, without_dead_code
from tapelib.graph.passes.shared_loops import SharedBranches, SharedLoops
from tapelib.graph.passes.user_rewrites import NodeView, UserRewrite
from tapelib.plumbing import forking
from tapelib.plumbing.frames import user_line


class Plugin:
    """A registered pass. `unregister()` removes it, and so does the end of a `with` block."""

    def __init__(self, device_type: str, rewrite: Callable[[NodeView], Any], flags: Flags) -> None:
        self._device_type, self._rewrite, self._flags = device_type, rewrite, flags
        self._name: str = getattr(rewrite, "__name__", None) or repr(rewrite)

    def __repr__(self) -> str:
        return f"<pass {self._name} for {self._device_type}>"

    def unregister(self) -> None:
        """Remove the pass. Functions are traced again without it."""
        global _plugins, _generation
        with _registering:
            if self in _plugins:
                _plugins = tuple(plugin for plugin in _plugins if plugin is not self)
                _generation += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unregister()


_plugins: tuple[Plugin, ...] = ()
_generation = 0
_registering = forking.new_lock()


def generation() -> int:
    """A number that changes whenever the set of plugins does. Read it before optimising."""
    return _generation


def register_pass(
    device_type: str, rewrite: Callable[[NodeView], Any], passes: Passes = None
) -> Plugin:
    """Offer `rewrite` every node on a device of this type, whenever a graph is optimised.

    It returns None to keep the node, or NumPy code on the graph's values to take its place.
    `passes` turns off built-in passes for graphs that use such a device: `{"algebra": "off"}`.
    The result has an `unregister()` method, and calls it at the end of a `with` block.

    >>> from tapelib.graph import register_pass
    >>> def log_of_exp(node):
    ...     if node.op_type == "log" and node.inputs[0].producer.op_type == "exp":
    ...         return node.inputs[0].producer.inputs[0]
    >>> with register_pass("CPU", log_of_exp):
    ...     print(tl.function(lambda x: np.log(np.exp(x)))(np.array([1000.0])))
    [1000.]
    """
    global _plugins, _generation
    if not isinstance(device_type, str) or not callable(rewrite):
        raise InvalidTypeError(
            'Expected a device type and a function, as in register_pass("CPU", rewrite), but got '
            f"{device_type!r} and {rewrite!r}."
        )
    if not re.fullmatch(r"[\w-]+", device_type):
        raise InvalidValueError(
            f'A pass is registered for a type of device, such as "CPU", not for {device_type!r}.'
        )
    plugin = Plugin(device_type.upper(), rewrite, checked_flags(passes))
    with _registering:
        _plugins += (plugin,)
        _generation += 1
    return plugin


def _type_of(device: str | None, default: str) -> str:
    """The TYPE of "TYPE:0" or "/job:J/replica:R/task:T/device:TYPE:0"."""
    for part in device.split("/") if device else ():
        if part and not part.startswith(("job:", "replica:", "task:")):
            return part.removeprefix("device:").partition(":")[0].upper()
    return default


def optimise(body: Body, flags: Any = None) -> Body:
    """An equivalent body that does less. A node without a device counts as one on the CPU."""
    if plugins := _plugins:
        present = {"CPU"} | {_type_of(name, "CPU") for name in _devices(body)}
        plugins = tuple(plugin for plugin in plugins if plugin._device_type in present)
    return _Optimizer(_enabled(checked_flags(flags), plugins), plugins).run(body, "CPU")


@per_body
def _devices(body: Body) -> set[str | None]:
    inner = (_devices(part) for node in body.nodes for part in bodies_in(node.params))
    return {node.device for node in body.nodes}.union(*inner)


def _enabled(flags: Flags, plugins: tuple[Plugin, ...]) -> set[str]:
    enabled = set()
    for name, flag in flags._asdict().items():
        against = [plugin for plugin in plugins if getattr(plugin._flags, name) is Flag.OFF]
        if against and flag is Flag.ON:
            line = user_line()
            message = (
                f"The pass {name!r} was set to on, but will not run: the pass "
                f"{against[0]._name!r}, registered for {against[0]._device_type}, turns it off."
            )
            warnings.warn_explicit(message, UserWarning, line.filename, line.number)
        if not against and flag is not Flag.OFF:
            enabled.add(name)
    return enabled


class _Optimizer:
    def __init__(self, enabled: set[str], plugins: tuple[Plugin, ...]) -> None:
        self._enabled, self._plugins = enabled, plugins
        # A body that several nodes share stays shared, so that they can still be merged.
        self._done: dict[tuple[Body, str], Body] = {}

    def run(self, body: Body, default: str) -> Body:
        if (body, default) not in self._done:
            self._done[body, default] = self._optimised(body, default)
        return self._done[body, default]

    def _optimised(self, body: Body, default: str) -> Body:
        body = self._pruned(body)
        nodes = [self._inside(node, default) for node in body.nodes]
        body = self._simplified(changed_to(body, nodes, body.outputs))
        for plugin in self._plugins:
            devices = {d for d in _devices(body) if _type_of(d, default) == plugin._device_type}
            rewritten = Rewriter(body, [UserRewrite(plugin._rewrite, plugin._name, devices)]).run()
            if rewritten is not body:
                body = self._simplified(rewritten)
        return body

    def _inside(self, node: Node, default: str) -> Node:
        if not (bodies := bodies_in(node.params)):
            return node
        # What a node holds runs where the node does, unless it names a device.
        inherited = _type_of(node.device, default)
        if all(self.run(body, inherited) is body for body in bodies):
            return node
        return node._replace(params=with_bodies(node.params, lambda b: self.run(b, inherited)))

    def _pruned(self, body: Body) -> Body:
        return without_dead_code(body) if "dead_code" in self._enabled else body

    def _simplified(self, body: Body) -> Body:
        # One walk for them all, since each makes work for the others.
        passes: list[tuple[str, Rewrite]] = [
            ("constant_folding", ConstantFolding()),
            ("algebra", algebra),
            ("common_subexpressions", CommonSubexpressions()),
            ("common_subexpressions", SharedLoops()),
            ("common_subexpressions", SharedBranches()),
        ]
        rewrites = [rewrite for name, rewrite in passes if name in self._enabled]
        return self._pruned(Rewriter(body, rewrites).run() if rewrites else body)
