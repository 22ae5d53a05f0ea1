"""Streams and events as vector clocks. Kernels run at once; the clocks say which order a GPU would be bound to."""

import weakref
from typing import NamedTuple

_streams = weakref.WeakSet()
_host_clock = {}  # every stream runs after this, as well as after its own clock


class Stream:
    def __init__(self, *_, **__):
        self.clock = {}  # for each stream, the last of its launches that this one runs after
        _streams.add(self)

    def follow(self, clock):
        for stream, tick in list(clock.items()):
            self.clock[stream] = max(tick, self.clock.get(stream, 0))

    def launch(self, kernel):
        self.clock[self] = self.clock.get(self, 0) + 1
        return Launch(self, self.clock[self], kernel)

    def is_after(self, launch):
        return max(self.clock.get(launch.stream, 0), _host_clock.get(launch.stream, 0)) >= launch.tick

    def wait_stream(self, other):
        self.follow(other.clock)

    def wait_event(self, event):
        self.follow(event.clock)


class Launch(NamedTuple):
    stream: Stream
    tick: int
    kernel: str


def host_waits_for(clock):
    """Whatever is launched from now on, on any stream, runs after that point."""
    for stream, tick in list(clock.items()):
        _host_clock[stream] = max(tick, _host_clock.get(stream, 0))


def host_waits_for_all():
    for stream in list(_streams):
        host_waits_for(stream.clock)
