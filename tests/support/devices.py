"""Devices and helpers for the tests of the runtime."""

import threading

import tapelib as tl
from tapelib import runtime
from tapelib.plumbing import nest

# No wait in a test that passes comes near this many seconds.
LONG = 60


class Box:
    """A handle that nothing can mistake for an array."""

    def __init__(self, array):
        self.inside = array


class Boxes(runtime.CustomDevice):
    def __init__(self):
        self.operations, self.threads, self.copied_on, self.closings = [], [], 0, 0

    def copy_on(self, array):
        self.copied_on += 1
        return Box(array)

    def copy_off(self, handle):
        return handle.inside

    def execute(self, operation, inputs):
        self.operations.append(operation)
        self.threads.append(threading.current_thread())
        return list(map(Box, operation(*[x.inside if type(x) is Box else x for x in inputs])))

    def close(self):
        self.closings += 1

    @property
    def names(self):
        return [operation.op_type for operation in self.operations]


class Gated(Boxes):
    """`np.sin` waits here until the gate is open, and `np.tan` fails."""

    def __init__(self):
        super().__init__()
        self.reached, self.gate = threading.Event(), threading.Event()

    def execute(self, operation, inputs):
        if operation.op_type == "sin":
            self.reached.set()
            assert self.gate.wait(LONG)
        if operation.op_type == "tan":
            raise ZeroDivisionError("planted")
        return super().execute(operation, inputs)


def registered(device, name="BOX:0"):
    runtime.register_device(device, name)
    return device


def on_host(results):
    return nest.map_leaves(lambda y: y.numpy() if isinstance(y, tl.Tensor) else y, results)


def short(tensor):
    return tensor.device.split("device:")[1]


class InThread(threading.Thread):
    """Starts at once. `result` waits for it, and raises what it raised."""

    def __init__(self, function):
        super().__init__(daemon=True)
        self.function, self.error = function, None
        self.start()

    def run(self):
        try:
            self.value = self.function()
        except BaseException as error:
            self.error = error

    def result(self, seconds=LONG):
        self.join(seconds)
        assert not self.is_alive()
        if self.error:
            raise self.error
        return self.value
