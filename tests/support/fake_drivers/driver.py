"""The calls that CUDA's driver API and HIP have in common, under CUDA's names."""

import ctypes
import itertools
import math
import threading
import traceback
from collections import Counter
from functools import partial

import numpy as np

from support import ptx
from support.fake_drivers import objects as o
from support.fake_drivers.library import U32, load_library, put, words
from support.fake_drivers.objects import MisuseError, StatusError, require

KERNEL_MILLISECONDS = 0.25  # on the clock that events read
MEMORY_BYTES = 1 << 30


def exported(method):
    method.is_exported = True
    return method


class FakeDriver:
    """A machine with one GPU of each of `chips`. It lasts as long as the process, as a library
    does, and `reset` puts back what a test may change.
    """

    def __init__(self, compiler, folder):
        self.memory, self.allocations, self.objects = ptx.Memory(), {}, {}
        self.thread, self.lock = threading.local(), threading.RLock()
        self._handles, self._clock = itertools.count(0x1000, 0x10), 0.0
        self.reset()
        methods = {
            self.spelling("".join(word[0].upper() + word[1:] for word in name.split("_"))): method
            for name in dir(type(self))
            if getattr(method := getattr(self, name), "is_exported", False)
        }
        self.library = load_library(compiler, folder / self.file, methods, self._invoke)

    def reset(self):
        self.count = len(self.chips)
        self.free_bytes = MEMORY_BYTES
        self.failures = {}  # a status for each call that is to fail, by its exported name
        self.lost = None  # why a kernel failed
        self.violations, self.calls, self.launches = [], Counter(), []

    def device(self, chip):
        return f"{self.backend}:{list(self.chips).index(chip)}"

    def alive(self, kind):
        return sum(isinstance(each, kind) for each in list(self.objects.values()))

    def _invoke(self, name, method, arguments):
        with self.lock:
            self.calls[name] += 1
            try:
                if name in self.failures:
                    raise StatusError(self.failures[name])
                return method(*arguments) or 0
            except StatusError as error:
                if isinstance(error, MisuseError):
                    self.violations.append(f"{name}: {error.text}")
                status = error.status
            except Exception:
                self.violations.append(f"{name}: {traceback.format_exc()}")
                status = o.UNKNOWN
            self.thread.last_error = status
            return status

    def gpu(self):
        """The one that this thread works on."""
        number = self.current()
        require(number is not None, "no context is current", o.INVALID_CONTEXT)
        if self.lost:
            raise StatusError(o.ILLEGAL_ADDRESS)
        return number

    def chip(self, number):
        require(number < len(self.chips), f"there is no device {number}", o.INVALID_DEVICE)
        return list(self.chips)[number]

    def add(self, thing):
        handle = next(self._handles)
        self.objects[handle] = thing
        return handle

    def give(self, out, thing):
        put(out, ctypes.c_uint64, self.add(thing))

    def get(self, handle, kind):
        thing, gpu = self.objects.get(handle), self.gpu()
        require(isinstance(thing, kind), f"{handle:#x} is no {kind.__name__}", o.INVALID_HANDLE)
        require(thing.gpu == gpu, f"the {kind.__name__} is another device's", o.INVALID_HANDLE)
        return thing

    def wait(self, stream, mark=None):
        stream.run_until(stream.mark() if mark is None else mark)
        self.gpu()

    def bytes_at(self, address, size=None):
        """Device memory, by default to the end of its allocation."""
        for start, (_, length) in list(self.allocations.items()):
            if start <= address and address + (size or 1) <= start + length:
                size = start + length - address if size is None else size
                return np.frombuffer(self.memory.view(address, size), np.uint8)
        raise MisuseError(o.INVALID_VALUE, f"{size} bytes at {address:#x} are not allocated")

    def allocate(self, gpu, size):
        address = self.memory.allocate(size)
        self.allocations[address] = gpu, size
        return address

    def deallocate(self, address):
        del self.allocations[address]
        self.memory.free(address)

    @exported
    def device_get_count(self, out):
        put(out, ctypes.c_int, self.count)

    @exported
    def mem_alloc(self, out, size):
        gpu = self.gpu()
        require(size > 0, "an allocation is empty")
        if size > self.free_bytes:
            raise StatusError(o.OUT_OF_MEMORY)
        self.free_bytes -= size
        put(out, ctypes.c_uint64, self.allocate(gpu, size))

    @exported
    def mem_free(self, address):
        gpu = self.gpu()
        require(self.allocations.get(address, [None])[0] == gpu, "it is no allocation of this GPU")
        self.ctx_synchronize()
        self.free_bytes += self.allocations[address][1]
        self.deallocate(address)

    def _copy(self, stream, size, to, source):
        def copy():
            to()[:] = source()

        to(), source()
        require(size > 0, "a copy is empty")
        self.get(stream, o.Stream).pending.append(copy)

    def _host(self, address, size):
        return lambda: np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    @exported
    def memcpy_hto_d_async(self, to, source, size, stream):
        self._copy(stream, size, partial(self.bytes_at, to, size), self._host(source, size))

    @exported
    def memcpy_dto_h_async(self, to, source, size, stream):
        self._copy(stream, size, self._host(to, size), partial(self.bytes_at, source, size))

    @exported
    def memcpy_dto_d_async(self, to, source, size, stream):
        self._copy(stream, size, *(partial(self.bytes_at, at, size) for at in (to, source)))

    @exported
    def stream_create(self, out, flags: U32):
        require(flags <= 1, "the flags are unknown")
        self.give(out, o.Stream(self.gpu()))

    @exported
    def stream_synchronize(self, stream):
        self.wait(self.get(stream, o.Stream))

    @exported
    def ctx_synchronize(self):
        gpu = self.gpu()
        for stream in list(self.objects.values()):
            if isinstance(stream, o.Stream) and stream.gpu == gpu:
                self.wait(stream)

    @exported
    def event_create(self, out, flags: U32):
        require(flags <= 1, "the event cannot be timed")
        self.give(out, o.Event(self.gpu()))

    @exported
    def event_record(self, event, stream):
        event, stream = self.get(event, o.Event), self.get(stream, o.Stream)
        stream.pending.append(lambda: setattr(event, "time", self._clock))
        event.stream, event.mark, event.time = stream, stream.mark(), None

    @exported
    def event_synchronize(self, event):
        event = self.get(event, o.Event)
        if event.stream:
            self.wait(event.stream, event.mark)

    @exported
    def event_elapsed_time(self, out, start, stop):
        start, stop = self.get(start, o.Event), self.get(stop, o.Event)
        require(start.stream and stop.stream, "an event was never recorded", o.INVALID_HANDLE)
        require(None not in (start.time, stop.time), "an event is still to come", o.NOT_READY)
        put(out, ctypes.c_float, stop.time - start.time)

    @exported
    def module_get_function(self, out, handle, name):
        module, name = self.get(handle, o.Module), ctypes.string_at(name).decode()
        function = o.Function(module.gpu, name, handle, *self.find(module, name))
        module.functions.append(self.add(function))
        put(out, ctypes.c_uint64, module.functions[-1])

    @exported
    def module_unload(self, handle):
        for each in [*self.get(handle, o.Module).functions, handle]:
            del self.objects[each]

    def checked_launch(self, handle, grid, block, shared, pointers, extra):
        """Arguments are copied at once, by the sizes that the code declares."""
        function = self.get(handle, o.Function)
        require(pointers and not extra, "arguments must come as an array of pointers")
        require(min(*grid, *block) > 0 and math.prod(block) <= 1024, f"the block is {block}")
        require(grid[0] < 1 << 31 and max(grid[1:]) < 1 << 16, f"the grid is {grid}")
        require(shared <= function.dynamic_shared_limit, f"{shared} B of dynamic shared memory")
        self.check_launch(function, grid, block)
        sizes = function.argument_sizes
        arguments = list(map(ctypes.string_at, words(pointers, len(sizes)), sizes))
        return o.Launch(handle, grid, block, shared, arguments)

    def _run(self, launch):
        if self.lost:
            return
        self.launches.append(launch)
        self._clock += KERNEL_MILLISECONDS
        try:
            require(launch.function in self.objects, "its module was unloaded")
            self.execute(self.objects[launch.function], launch)
        except Exception as error:
            self.lost = getattr(error, "text", None) or traceback.format_exc()

    @exported
    def launch_kernel(
        self, f, x: U32, y: U32, z: U32, i: U32, j: U32, k: U32, shared: U32, on, pointers, extra
    ):
        launch = self.checked_launch(f, (x, y, z), (i, j, k), shared, pointers, extra)
        self.get(on, o.Stream).pending.append(partial(self._run, launch))

    @exported
    def graph_create(self, out, flags: U32):
        require(flags == 0, "the flags must be 0")
        self.give(out, o.Graph(self.gpu()))

    @exported
    def graph_add_kernel_node(self, out, graph, dependencies, count, parameters):
        graph, before = self.get(graph, o.Graph), words(dependencies, count)
        require(set(before) <= set(graph.nodes), "a dependency is not in the graph")
        node, handle = self.node_parameters.from_address(parameters), next(self._handles)
        shape = tuple(node.grid), tuple(node.block), node.shared
        launch = self.checked_launch(node.function, *shape, node.pointers, node.extra)
        graph.nodes[handle] = launch, before
        put(out, ctypes.c_uint64, handle)

    @exported
    def graph_instantiate(self, out, graph, flags):
        """Of the nodes that may run, the one that was added last goes first."""
        require(flags == 0, "the flags are for other kinds of graph")
        waiting, launches = dict(self.get(graph, o.Graph).nodes), []
        while waiting:
            ready = max(n for n, (_, before) in waiting.items() if not waiting.keys() & before)
            launches.append(waiting.pop(ready)[0])
        self.give(out, o.Executable(self.gpu(), launches))

    @exported
    def graph_launch(self, executable, stream):
        launches = self.get(executable, o.Executable).launches
        self.get(stream, o.Stream).pending.extend(partial(self._run, each) for each in launches)

    @exported
    def graph_destroy(self, graph):
        self.get(graph, o.Graph)
        del self.objects[graph]

    @exported
    def graph_exec_destroy(self, executable):
        self.get(executable, o.Executable)
        del self.objects[executable]
