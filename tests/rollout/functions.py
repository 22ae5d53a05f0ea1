"""Tools and an environment, as a user would write them."""

from __future__ import annotations

import asyncio
import os
import time
from pathlib import Path
from typing import Literal

import pydantic


class Point(pydantic.BaseModel):
    x: float
    y: float


class Opaque:
    def __str__(self):
        return "opaque"


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def shout(text: str, times: int = 1):
    await asyncio.sleep(0)
    return text.upper() * times


def measure(points: list[Point], axis: Literal["x", "y"] = "x"):
    return {"sum": sum(getattr(point, axis) for point in points)}


def nothing() -> Opaque:
    return Opaque()


def undecoded():
    return b"\xff".decode(errors="surrogateescape")


def divide(a: float, b: float):
    return a / b


def sleep(seconds: float):
    time.sleep(seconds)


async def nap(seconds: float):
    await asyncio.sleep(seconds)


def process_id():
    return os.getpid()


class Counts:
    """Gives each turn its number as a reward, and leaves a file when it is closed."""

    def __init__(self, row):
        self.folder = Path(row["folder"])
        self.turns = 0

    def step(self, messages):
        self.turns += 1
        return "Go on", self.turns

    def close(self):
        with open(self.folder / "closed", "a") as file:
            print(os.getpid(), file=file)


def untyped(a):
    return a


def variadic(*numbers: int):
    return numbers


def takes_opaque(thing: Opaque):
    return thing
