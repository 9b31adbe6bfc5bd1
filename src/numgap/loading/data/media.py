"""Decodes images and sounds for a model's preprocessing."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy

from numgap.errors import InputError, require, summarize

IMAGES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".jp2", ".webp", ".avif", ".gif", ".bmp", ".tga"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
)
SOUNDS = (".wav",)
SAMPLING_RATE = 16_000
# Floats may pass full scale, which is 1, but not this far.
_LOUDEST = 16


def decode(path: Path) -> Any:
    """Returns an upright RGB image, or a sound as float32 samples of one channel at 16 kHz."""
    try:
        return _sound(path) if path.suffix.lower() in SOUNDS else _image(path)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read {path} ({summarize(error)}). Save it again, or take it out."
        ) from error


def _image(path: Path) -> Any:
    require("PIL", extra="hf", purpose="Reading images")
    from numgap.loading.data.images import read_image

    return read_image(path)


def _sound(path: Path) -> numpy.ndarray[Any, Any]:
    require("scipy", extra="hf", purpose="Reading sounds")
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    rate, stored = wavfile.read(path)
    values = stored.astype(numpy.float64)
    if stored.dtype.kind in "iu":
        half = 2.0 ** (8 * stored.dtype.itemsize - 1)
        values = values / half - (stored.dtype.kind == "u")
    elif (peak := numpy.abs(values).max(initial=0)) > _LOUDEST:
        raise InputError(
            f"{path} holds floats of up to {peak:g}, and a sound's full scale is 1. Divide them by "
            "their own full scale, or save them as integers."
        )
    values = values.reshape(len(values), -1).mean(1)
    common = math.gcd(rate, SAMPLING_RATE)
    resampled = resample_poly(values, SAMPLING_RATE // common, rate // common)
    return numpy.asarray(resampled, dtype=numpy.float32)
