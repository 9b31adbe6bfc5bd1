"""An image of any depth gives the picture that it shows, or a message with the cause."""

import struct

import numpy as np
import pytest
from PIL import Image

from numgap import InputError
from numgap.loading.data import media

GREY = np.array([[0, 100, 255], [50, 60, 70]], np.uint8)
RGB = np.stack([GREY] * 3, -1)
WIDE = GREY.astype(np.int64)


def pillow(values, **options):
    return lambda path: Image.fromarray(values).save(path, **options)


def netpbm(magic, largest, values):
    header = f"{magic} 3 2 {largest}\n".encode()
    return lambda path: path.write_bytes(header + values.round().astype(">u2").tobytes())


def tiff(values, *, negative=False):
    """Uncompressed, in the values' own type. Pillow writes only a few of these."""
    channels = values.size // GREY.size
    tags = {256: 3, 257: 2, 258: 8 * values.itemsize, 259: 1}
    tags |= {262: 2 if channels > 1 else int(not negative), 273: 8, 277: channels, 278: 2}
    tags |= {279: values.nbytes, 339: 1 + "uif".index(values.dtype.kind)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    content = struct.pack("<2sHI", b"II", 42, 8 + values.nbytes) + values.tobytes()
    return lambda path: path.write_bytes(content + struct.pack("<H", 10) + entries + bytes(4))


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


SAME = {
    "phone.png": turned,
    "16.png": pillow((WIDE * 257).astype(np.uint16)),
    "16.tif": tiff((WIDE * 257).astype(np.uint16)),
    "16_signed.tif": tiff((WIDE * 32767 // 255).astype(np.int16)),
    "16_negative.tif": tiff(((255 - WIDE) * 257).astype(np.uint16), negative=True),
    "16_colour.tif": tiff(RGB.astype(np.uint16) * 257),
    "8_in_16.tif": tiff(GREY.astype(np.uint16)),
    "8_in_32.tif": pillow(GREY.astype(np.int32)),
    "16_in_32.tif": pillow((WIDE * 257).astype(np.int32)),
    "32.tif": tiff((WIDE * 0x01010101).astype(np.uint32)),
    "32_signed.tif": tiff((WIDE * (2**31 - 1) // 255).astype(np.int32)),
    "unit.tif": pillow(np.float32(GREY / 255)),
    "unit_packed.tif": pillow(np.float32(GREY / 255), compression="tiff_deflate"),
    "float.tif": pillow(np.float32(GREY)),
    "float.pfm": pillow(np.float32(GREY / 255)),
    "16.ppm": netpbm("P5", 65535, WIDE * 257),
    "10.pgm": netpbm("P5", 1023, WIDE * 1023 / 255),
    "16_colour.ppm": netpbm("P6", 65535, RGB.astype(int) * 257),
    "unused_alpha.png": pillow(np.dstack([RGB, GREY * 0])),
}


@pytest.mark.parametrize("name", SAME)
def test_an_image_is_upright_and_rgb_whatever_its_depth(tmp_path, name):
    SAME[name](tmp_path / name)
    assert np.array_equal(media.decode(tmp_path / name), RGB)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (tiff((WIDE * 16).astype(np.uint16)), "values from 0 to 4080"),
        (tiff(RGB.astype(np.uint16) * 16), "uses 12 at most"),
        (tiff((WIDE * 8 - 1000).astype(np.int16)), "values from -1000 to 1040"),
        (tiff(np.float32(GREY / 127.5 - 1)), "values from -1 to 1"),
        (tiff(np.float32(GREY / 51)), "values from 0 to 5"),
        (tiff(np.float32(GREY * np.nan)), "values from nan"),
        (tiff(np.float32(RGB / 255)), "colours of 32 bits"),
        (pillow(GREY, save_all=True, append_images=[Image.fromarray(GREY)]), "stack of 2 images"),
    ],
)
def test_an_image_that_is_in_doubt_names_the_cause(tmp_path, write, message):
    write(tmp_path / "a.tif")
    with pytest.raises(InputError, match=message):
        media.decode(tmp_path / "a.tif")


def with_palette(path):
    image = Image.fromarray(np.where(GREY == 255, 9, GREY).astype(np.uint8)).convert("P")
    image.save(path, transparency=9)


@pytest.mark.parametrize(
    "write",
    [
        pillow(np.dstack([RGB * 0, 255 - GREY])),
        pillow(np.dstack([GREY * 0, 255 - GREY])),
        pillow(np.where(GREY == 255, 9, WIDE * 257).astype(np.uint16), transparency=9),
        with_palette,
    ],
)
def test_a_transparent_image_lies_on_white(tmp_path, write):
    write(tmp_path / "a.png")
    assert np.array_equal(media.decode(tmp_path / "a.png"), RGB)


def test_a_white_drawing_lies_on_black(tmp_path):
    pillow(np.dstack([RGB * 0 + 255, GREY]))(tmp_path / "a.png")
    assert np.array_equal(media.decode(tmp_path / "a.png"), RGB)
