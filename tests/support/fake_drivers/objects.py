"""What a driver hands out, and the statuses that CUDA and HIP number alike."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED = 1, 2, 3
NO_DEVICE, INVALID_DEVICE = 100, 101
INVALID_IMAGE, INVALID_CONTEXT, NO_BINARY_FOR_GPU = 200, 201, 209
INVALID_HANDLE, NOT_FOUND, NOT_READY = 400, 500, 600
ILLEGAL_ADDRESS, UNKNOWN = 700, 999


class StatusError(Exception):
    """A failure that a correct program may meet."""

    def __init__(self, status):
        self.status = status


class MisuseError(StatusError):
    """A call that breaks a rule."""

    def __init__(self, status, text):
        self.status, self.text = status, text


def require(condition, text, status=INVALID_VALUE):
    if not condition:
        raise MisuseError(status, text)


@dataclass(eq=False)
class Stream:
    """Work is done as late as the rules allow, so that a missing wait gives a wrong answer."""

    gpu: int
    pending: deque = field(default_factory=deque)
    done: int = 0

    def mark(self):
        return self.done + len(self.pending)

    def run_until(self, mark):
        while self.done < mark:
            self.done += 1
            self.pending.popleft()()

    def finish(self):
        self.run_until(self.mark())

    def wait_for(self, other):
        mark = other.mark()
        self.pending.append(lambda: other.run_until(mark))


@dataclass(eq=False)
class Event:
    gpu: int
    stream: Stream | None = None
    mark: int = 0
    time: float | None = None


@dataclass(eq=False)
class Module:
    gpu: int
    code: Any
    functions: list = field(default_factory=list)


@dataclass(eq=False)
class Function:
    gpu: int
    name: str
    module: int
    code: Any
    argument_sizes: list
    dynamic_shared_limit: int


class Launch(NamedTuple):
    function: int
    grid: tuple
    block: tuple
    shared: int
    arguments: list


@dataclass(eq=False)
class Graph:
    gpu: int
    nodes: dict = field(default_factory=dict)  # each node's launch, and the nodes that it follows


@dataclass(eq=False)
class Executable:
    gpu: int
    launches: list
