"""Decodes an image file of any depth to the 8-bit RGB picture that it shows."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from numgap.errors import InputError

_ADVICE = "Save it with 8 bits a channel, or store the preprocessed values in a .npy file."
# Below this part of its range an image is nearly black, so the range is in doubt.
_DARKEST = 1 / 16
# Resampling leaves floats a little outside their range.
_OVERSHOOT = 0.02


def read_image(path: Path) -> Image.Image:
    try:
        stored = Image.open(path)
    except UnidentifiedImageError as error:
        raise InputError(
            f"Cannot read {path}. It is no image, or one that Pillow does not decode, such as "
            f"64-bit values or colours of 32 bits each. {_ADVICE}"
        ) from error
    with stored:
        tags = dict(getattr(stored, "tag_v2", {}))
        _check_layout(path, stored, tags)
        # Pillow keeps only the high byte of such a channel.
        is_narrowed = any(";16B" in str(tile[3]) for tile in stored.tile) or _bits(tags) == 16
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F" or image.mode.startswith("I"):
            image = _with_eight_bits(path, image, tags, is_scaled=stored.format == "PPM")
        elif is_narrowed and numpy.asarray(image.convert("RGB")).max() < 256 * _DARKEST:
            raise InputError(
                f"{path} has 16 bits a channel and uses 12 at most, so it would be nearly black. "
                f"{_ADVICE}"
            )
        return _opaque(image)


def _bits(tags: dict[int, Any]) -> int:
    return int(numpy.max(tags.get(TiffImagePlugin.BITSPERSAMPLE, 0)))


def _check_layout(path: Path, stored: Image.Image, tags: dict[int, Any]) -> None:
    """Refuses the TIFF files of which Pillow would give a part, or noise."""
    if not isinstance(stored, TiffImagePlugin.TiffImageFile):
        return
    is_planar = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and len(stored.getbands()) > 1
    if is_planar and _bits(tags) > 8 and stored.info["compression"] == "raw":
        raise InputError(f"{path} has a 16-bit plane a colour, which Pillow misreads. {_ADVICE}")
    if stored.n_frames > 1:
        size = stored.size
        stored.seek(1)
        # A smaller page is a preview.
        if stored.size == size:
            raise InputError(
                f"{path} is a stack of {stored.n_frames} images. Save each in a file of its own."
            )
        stored.seek(0)


def _with_eight_bits(
    path: Path, image: Image.Image, tags: dict[int, Any], *, is_scaled: bool
) -> Image.Image:
    """Pillow's own conversion would cut the values off at 255, whatever their range."""
    values, bits = numpy.asarray(image), _bits(tags) or 16
    is_signed = 2 in numpy.ravel(tags.get(TiffImagePlugin.SAMPLEFORMAT, 1))
    if values.dtype == numpy.int32 and not is_signed:
        values = values.view(numpy.uint32)
    largest = 2 ** (bits - is_signed) - 1
    if image.mode == "F":
        white = _white(path, values, [1, 255, 65535], _OVERSHOOT)
    elif is_scaled or bits == 12:
        white = largest
    else:
        white = _white(path, values, [255, min(65535, largest), largest], 0)
    grey = (values / white * 255).round().clip(0, 255).astype(numpy.uint8)
    # Zero is white in such a file, and Pillow inverts only those of 8 bits.
    is_negative = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    narrow = Image.fromarray(255 - grey if is_negative else grey)
    if (clear := image.info.get("transparency")) is not None:
        narrow.putalpha(Image.fromarray(values != clear))
    return narrow


def _white(path: Path, values: numpy.ndarray[Any, Any], usual: list[int], slack: float) -> int:
    """Returns the value of white: the first of the usual ones that holds the image."""
    low, high = float(values.min()), float(values.max())
    for white in usual:
        fills = white == usual[0] or high >= white * _DARKEST
        if fills and -slack * white <= low and high <= white * (1 + slack):
            return white
    ranges = " or ".join(f"0 to {white:,}" for white in dict.fromkeys(usual))
    raise InputError(
        f"{path} has values from {low:g} to {high:g}, so numgap cannot tell which are black and "
        f"white. It knows images that fill the range {ranges}. {_ADVICE}"
    )


def _opaque(image: Image.Image) -> Image.Image:
    """Lays the image on white. The colours under transparent pixels are arbitrary."""
    if not ({"A", "a"} & set(image.getbands()) and image.mode != "LAB") and (
        "transparency" not in image.info
    ):
        return image.convert("RGB")
    image = image.convert("RGBA")
    # Some writers leave the fourth channel at zero.
    if image.getchannel("A").getbbox() is None:
        return image.convert("RGB")
    on_white, on_black = (
        Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")
        for colour in ("white", "black")
    )
    # A white drawing would vanish.
    is_blank = ImageOps.invert(on_white).getbbox() is None
    return on_black if is_blank else on_white
