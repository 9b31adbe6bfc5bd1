"""Decodes images and sounds for a model's preprocessing."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy

from numgap.errors import InputError, require, summarize

IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm")
SOUNDS = (".wav",)
SAMPLING_RATE = 16_000


def decode(path: Path) -> Any:
    """An upright RGB image, or a sound as float32 samples of one channel at 16 kHz."""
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
    from PIL import Image, ImageOps

    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        # Pillow's own conversion would cut 16-bit values off at 255.
        if image.mode.startswith("I;16"):
            image = Image.fromarray((numpy.asarray(image) >> 8).astype(numpy.uint8))
        return image.convert("RGB")


def _sound(path: Path) -> numpy.ndarray[Any, Any]:
    require("scipy", extra="hf", purpose="Reading sounds")
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    rate, stored = wavfile.read(path)
    values = stored.astype(numpy.float64)
    if stored.dtype.kind in "iu":
        half = 2.0 ** (8 * stored.dtype.itemsize - 1)
        values = values / half - (stored.dtype.kind == "u")
    values = values.reshape(len(values), -1).mean(1)
    common = math.gcd(rate, SAMPLING_RATE)
    resampled = resample_poly(values, SAMPLING_RATE // common, rate // common)
    return numpy.asarray(resampled, dtype=numpy.float32)
