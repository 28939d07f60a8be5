"""Reads recordings, and cuts them into the windows that a model of speech takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qfuse.cli.messages import foreign
from qfuse.errors import QfuseError

SUFFIXES = frozenset({".wav", ".wave", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"})
# A window ends at the quietest fifth of a second in its last quarter, which is seldom in a word.
_PAUSE, _SEARCHED = 0.2, 0.25
# Channels cancel if their mean has less than this share of the loudest one's amplitude.
_CANCELLED = 0.1
# Lossy codecs overshoot full scale, but not by this much. Such floats hold an integer type's range.
_OVERSHOOT = 2


class Window(NamedTuple):
    """Some frames of a file, at the file's own rate."""

    path: Path
    start: int
    stop: int

    def read(self, rate: int) -> np.ndarray:
        """One channel, at `rate` samples a second."""
        import soxr

        sound, own_rate = self.frames()
        # A constant offset would ring at both ends, and so make silence sound.
        offset = sound.mean() if sound.size else 0
        return np.asarray(soxr.resample(sound - offset, own_rate, rate) + offset)

    def frames(self) -> tuple[np.ndarray, int]:
        """One channel, and the file's rate."""
        with _opened(self.path) as file:
            if file.seekable():
                file.seek(self.start)
                channels = file.read(self.stop - self.start, "float32", always_2d=True)
            else:  # As with the telephone codecs.
                channels = _decoded(self.path, self.path.stat().st_mtime_ns)[self.start : self.stop]
            if not np.isfinite(channels).all():
                raise ValueError("some samples are not finite")
            peak = np.abs(channels).max(initial=0)
            return _mixed(channels / peak if peak > _OVERSHOOT else channels), file.samplerate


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
                end, _ = Window(path, stop - count * pause, stop).frames()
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
        foreign(f"{path} cannot be read as sound", "Save it again as a 16-bit WAV file."),
    ):
        file = soundfile.SoundFile(source.fileno(), closefd=False)
        if not file.frames:
            raise QfuseError(
                f"{path} holds no sound, by its header. Give a recording, or if a recorder left "
                "this one unfinished, save it again in a sound editor."
            )
        yield file


@lru_cache(maxsize=1)
def _decoded(path: Path, version: int) -> np.ndarray:
    """All frames, kept for the file's next window."""
    with _opened(path) as file:
        return np.asarray(file.read(file.frames, "float32", always_2d=True))


def _mixed(channels: np.ndarray) -> np.ndarray:
    """Their mean, unless they cancel, as those of a balanced microphone in a stereo socket do."""
    mean: np.ndarray = channels.mean(1)
    if not mean.size:
        return mean
    loudest: np.ndarray = channels[:, channels.std(0).argmax()]
    return loudest if mean.std() < _CANCELLED * loudest.std() else mean
