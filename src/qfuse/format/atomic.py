"""Replaces a file all at once."""

import contextlib
import os
import stat
import time

from qfuse.errors import QfuseError
from qfuse.spill import one_at_a_time


def write_atomically(path: str | os.PathLike[str], *data: bytes | memoryview) -> None:
    """Readers, and whoever looks after a crash, see the old file or the new one, never a part."""
    if not isinstance(path, str | os.PathLike):
        raise QfuseError(f"Expected the path of a file, but got {type(path).__name__}.")
    name = os.fspath(path)
    target = os.path.realpath(name)  # A link keeps pointing at the file.
    if not os.path.basename(name) or (os.path.exists(target) and not os.path.isfile(target)):
        raise QfuseError(f"Cannot write {name!r}: it is not a regular file. Give a file's name.")
    partial = os.path.join(os.path.dirname(target), f".qfuse-{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as stream:
            with contextlib.suppress(OSError):
                os.chmod(partial, stat.S_IMODE(os.stat(target).st_mode))
            stream.writelines(one_at_a_time(data))
            stream.flush()
            os.fsync(stream.fileno())
        _replace(partial, target)
    except OSError as error:
        raise QfuseError(
            f"Cannot write {name!r}: {error.strerror}. Choose a writable folder that has room."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def _replace(source: str, target: str) -> None:
    """Windows refuses while a reader or a virus scanner has either file open, which soon ends."""
    for pause in (0.01, 0.05, 0.2, 0.5, 1.0) if os.name == "nt" else ():
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)
