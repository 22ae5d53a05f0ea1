"""File operations that a kill or a power cut leaves either done or not done."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import say


def sync(*paths: Path) -> None:
    """Waits until these files, or these folders' lists of names, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(content)
    sync(partial)
    partial.replace(path)
    sync(path.parent)


def remove_folder(folder: Path) -> None:
    """Renames it first, so that no half-removed folder keeps the name."""
    doomed = folder.with_name(f"{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    with suppress(FileNotFoundError):
        folder.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


def publish_folder(partial: Path, folder: Path) -> None:
    for file in partial.glob("*.safetensors"):  # which are made for their owner alone, whatever the umask
        with suppress(OSError):  # some file systems have no modes
            file.chmod(partial.stat().st_mode & 0o666)
    sync(*partial.rglob("*"), partial)
    remove_folder(folder)
    partial.rename(folder)
    sync(folder.parent)


@contextmanager
def lock_dir(folder: Path, key: str) -> Iterator[None]:
    """Makes the folder, and keeps other runs out with a lock that ends with this process. Left empty, it is removed."""
    made, path = [new for new in (folder, *folder.parents) if not os.path.lexists(new)], folder / ".lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = path.open("a")
    except OSError as error:
        raise InputError(f"{key}: cannot create {error.filename}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(lock.fileno()), path.stat()):  # its last holder has just removed it
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            raise InputError(f"{key}: another run is using {folder}") from None
        except OSError as error:
            say(f"Warning: {folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it")
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
                for new in made:
                    new.rmdir()
