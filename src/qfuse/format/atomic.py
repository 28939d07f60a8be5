"""Replaces a file all at once."""

import contextlib
import os
import stat

from qfuse.errors import QfuseError


def write_atomically(path: str | os.PathLike[str], *data: bytes | memoryview) -> None:
    """Readers, and whoever looks after a crash, see the old file or the new one, never a part."""
    if not isinstance(path, str | os.PathLike):
        raise QfuseError(f"Expected the path of a file, but got {type(path).__name__}.")
    name = os.fspath(path)
    target = os.path.realpath(name)  # A link keeps pointing at the file.
    if name.endswith(os.sep) or (os.path.exists(target) and not os.path.isfile(target)):
        raise QfuseError(f"Cannot write {name!r}: it is not a regular file. Give a file's name.")
    partial = os.path.join(os.path.dirname(target), f".qfuse-{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as stream:
            with contextlib.suppress(OSError):
                os.chmod(partial, stat.S_IMODE(os.stat(target).st_mode))
            stream.writelines(data)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise QfuseError(
            f"Cannot write {name!r}: {error.strerror}. Choose a writable folder that has room."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
