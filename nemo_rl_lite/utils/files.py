"""File operations that are safe from a kill, a power cut and a second run: atomic writes, and a folder's lock."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import warn


def sync(*paths: Path) -> None:
    """Flushes files, or folders' entries, to the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def partial_path(path: Path, unique: bool = False) -> Path:
    """The name to write under until `path` is complete. Unless it is unique, the next write clears what a kill left."""
    suffix = f"-{uuid.uuid4().hex[:8]}" if unique else ""
    return path.with_name(f"{path.name}.partial{suffix}")


@contextmanager
def atomic_file(path: Path, concurrent: bool = False) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` if the block succeeds.

    With `concurrent`, several processes may write the same content at once.
    """
    partial = partial_path(path, unique=concurrent)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_file(path) as partial:
        partial.write_bytes(content)


@contextmanager
def atomic_folder(folder: Path, concurrent: bool = False) -> Iterator[Path]:
    """Yields an empty folder to write in, which replaces `folder` if the block succeeds.

    With `concurrent`, several processes may write the same content at once. The first to finish then stays, since
    another process may be reading it.
    """
    partial = partial_path(folder, unique=concurrent)
    try:
        remove_folder(partial)
        partial.mkdir()
        yield partial
        publish_folder(partial, folder, keep_existing=concurrent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def publish_folder(partial: Path, folder: Path, keep_existing: bool = False) -> None:
    """Flushes a complete folder and gives it its final name. For writes that outlast an `atomic_folder` block."""
    for file in partial.glob("*.safetensors"):  # safetensors makes files private, whatever the umask
        with suppress(OSError):  # some file systems have no modes
            file.chmod(partial.stat().st_mode & 0o666)
    sync(*partial.rglob("*"), partial)
    if not keep_existing:
        remove_folder(folder)
    try:
        partial.rename(folder)
    except OSError:
        if not (keep_existing and folder.is_dir()):
            raise
    sync(folder.parent)


def remove_folder(folder: Path) -> None:
    """Removes a folder if it exists. It is renamed first, so that no half-removed folder keeps the name."""
    renamed = folder.with_name(f"{folder.name}.removed")
    shutil.rmtree(renamed, ignore_errors=True)
    with suppress(FileNotFoundError):
        folder.rename(renamed)
    shutil.rmtree(renamed, ignore_errors=True)


@contextmanager
def lock_dir(folder: Path, key: str) -> Iterator[None]:
    """Creates a folder and locks other runs out of it. `key` is the setting that names it.

    The lock ends with this process. Folders that were created here and are left empty are removed.
    """
    created = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    lock_file = folder / ".lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock_file.touch()  # tells a folder that cannot be written from one that cannot be locked
    except OSError as error:
        raise InputError(f"{key}: cannot create {error.filename}: {error.strerror}") from None

    lock = FileLock(lock_file, blocking=False, fallback_to_soft=False)  # a soft lock could outlive a killed run
    try:
        lock.acquire()
    except (Timeout, FileNotFoundError):  # the latter if its holder has just removed the folder
        raise InputError(f"{key}: another run is using {folder}") from None
    except OSError as error:
        warn(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it")
    try:
        yield
    finally:
        with suppress(OSError):
            lock_file.unlink()  # before the release, or it could be the next run's
        lock.release()
        with suppress(OSError):
            for path in created:
                path.rmdir()
