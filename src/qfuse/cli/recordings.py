"""Reads recordings, and cuts them into the windows that a model of speech takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qfuse.cli.messages import foreign
from qfuse.errors import QfuseError

SUFFIXES = frozenset({".wav", ".wave", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"})
# A window ends at the quietest fifth of a second in its last quarter, which is seldom in a word.
_PAUSE, _SEARCHED = 0.2, 0.25


class Window(NamedTuple):
    """Some frames of a file, at the file's own rate."""

    path: Path
    start: int
    stop: int

    def read(self, rate: int) -> np.ndarray:
        """One channel, at `rate` samples a second."""
        import soxr

        with _opened(self.path) as file:
            sound = _frames(file, self.start, self.stop)
            return np.asarray(soxr.resample(sound, file.samplerate, rate))


def check_recording(path: Path) -> Path:
    with _opened(path):
        return path


def windows(path: Path, seconds: float) -> list[Window]:
    """The whole recording, in parts of at most `seconds`."""
    with _opened(path) as file:
        parts: list[Window] = []
        start, longest = 0, max(int(seconds * file.samplerate), 1)
        pause = max(int(_PAUSE * file.samplerate), 1)
        while file.frames - start > longest:
            stop = start + longest
            if count := int(_SEARCHED * longest) // pause:
                end = _frames(file, stop - count * pause, stop)
                if len(end) < count * pause:  # The header promised more than there is.
                    break
                stop -= int(end.reshape(count, pause).var(1)[::-1].argmin()) * pause + pause // 2
            parts.append(Window(path, start, stop))
            start = stop
        return [*parts, Window(path, start, min(start + longest, file.frames))]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import soundfile

    with (
        path.open("rb") as source,
        foreign(f"{path} cannot be read as sound", "Save it again as a WAV file."),
    ):
        file = soundfile.SoundFile(source.fileno(), closefd=False)
        if not file.frames:
            raise QfuseError(f"{path} holds no sound. Give a recording.")
        yield file


def _frames(file: Any, start: int, stop: int) -> np.ndarray:
    file.seek(start)
    sound: np.ndarray = file.read(stop - start, "float32", always_2d=True).mean(1)
    if not np.isfinite(sound).all():
        raise ValueError("some samples are not finite")
    return sound
