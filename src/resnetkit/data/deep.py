"""Images whose values are more than an 8-bit picture holds, and the readers that keep them whole.

Pillow drops 16-bit colour to 8 bits, and opens few kinds of float or many-banded TIFF. So tifffile
reads such TIFFs, and libpng, through imagecodecs, such PNGs. Both are imported only for those.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile

from resnetkit.config.card import Depth

if TYPE_CHECKING:
    from tifffile import TiffPage

Tag = ExifTags.Base
MAX_BANDS = 4  # red, green, blue and one more
MAX_STORED_BANDS = 16  # of a TIFF that says which are its colours, since all are decoded
MAX_16_BITS = 65535
PNG_DEPTH_OFFSET = 24  # of the bits a sample, in the header chunk with which every PNG begins
# Values of TIFF's tags.
WHITE_IS_ZERO, BLACK_IS_ZERO = GREY_PHOTOMETRICS = (0, 1)
RGB_PHOTOMETRIC = 2
ASSOCIATED_ALPHA = 1  # by which the colours have been multiplied
UNASSOCIATED_ALPHA = 2
UNSIGNED_SAMPLES = 1
PREVIEW_OR_MASK = 0b101  # bits of NewSubfileType
# Outside TIFF, an alpha channel with more than this fraction of in-between values is a measurement.
MOST_TRANSLUCENT = 0.9


@dataclass(frozen=True)
class RawImage:
    """An upright image's values as they are stored. `transforms.window` makes a picture of them."""

    values: np.ndarray  # (H, W) or (H, W, 3), of any integer or floating type
    alpha: np.ndarray | None = None  # uint8 (H, W), if a further band is marked as that
    is_premultiplied: bool = False  # whether the file says that `values` include the `alpha`
    has_extra_band: bool = False  # which is a measurement, such as infrared, however it is marked
    profile: object = None  # its ICC profile, if any
    has_several_frames: bool = False
    # For a caller's 8-bit image in an array of another type: what takes it back to 0 to 255.
    scale: float | None = None
    white: int | None = None  # if the file states it, as a PGM or a PPM does
    black: int | None = None  # if zero is white in the file, as in many X-rays

    @property
    def depth(self) -> Depth:
        if self.values.dtype == np.uint8:
            return "8-bit"
        return "float" if self.values.dtype.kind == "f" else "integer"

    @property
    def brightness(self) -> np.ndarray:
        """The values to which a window applies, in which higher is brighter."""
        return self.values if self.black is None else self.black - self.values

    @property
    def needs_window(self) -> bool:
        return self.depth != "8-bit" and self.scale is None

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[1], self.values.shape[0]


Decoded = Image.Image | RawImage  # an ordinary file gives upright 8-bit RGB at once


def of_bands(
    bands: np.ndarray, *, last_is_alpha: bool = True, is_tiff: bool = False, profile: object = None
) -> RawImage:
    """Return (H, W, bands) as grey or RGB. A second or a fourth band may be their transparency."""
    count = bands.shape[2]
    values = bands[..., :3] if count >= 3 else bands[..., 0]
    if count in (1, 3):
        return RawImage(values, profile=profile)
    if not last_is_alpha:
        return RawImage(values, has_extra_band=True, profile=profile)
    alpha = _alpha_in_8_bits(bands[..., -1])
    is_band = is_measurement(bands[..., -1], is_tiff)
    # A drawing in a single ink has all its content in its transparency.
    is_one_colour = bool((values == values[0, 0]).all())
    return RawImage(values, alpha, has_extra_band=is_band and not is_one_colour, profile=profile)


def is_measurement(alpha: np.ndarray, is_tiff: bool) -> bool:
    """Return whether a band that is marked as alpha holds something other than transparency.

    True transparency is mostly clear or opaque. TIFF writers mark any fourth band as alpha, so
    there it takes less to tell.
    """
    if alpha.dtype == np.uint8 and alpha.min() == alpha.max():  # opaque, or evenly faded
        return False
    opaque = np.count_nonzero(
        alpha == (1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max)
    )
    translucent = np.count_nonzero(alpha) - opaque
    return bool(translucent > (opaque if is_tiff else MOST_TRANSLUCENT * alpha.size))


def _alpha_in_8_bits(band: np.ndarray) -> np.ndarray:
    if band.dtype.kind == "f":
        return (np.nan_to_num(band).clip(0, 1) * 255).round().astype(np.uint8)
    return (band >> (8 * band.itemsize - 8)).astype(np.uint8)


# Headers


class TiffHeader(ImageFile.ImageFile):
    """Stands for a TIFF that Pillow cannot open. It has the upright size, and no pixels."""

    format = "TIFF"

    def _open(self) -> None:
        import tifffile

        assert self.fp
        try:
            with tifffile.TiffFile(self.fp, name="image") as tiff:
                page = tiff.pages.first
                orientation = page.tags.valueof(Tag.Orientation, 1)
        except tifffile.TiffFileError as error:
            raise SyntaxError(error) from error  # which is how Pillow's readers decline a file
        _check_bands(page)
        self.is_deep = page.dtype != np.uint8
        self._mode = "RGB" if page.samplesperpixel >= 3 else "F"
        self._size = page.imagewidth, page.imagelength
        if orientation in range(5, 9):  # as in Pillow's reader
            self._size = self._size[::-1]


def is_deep(image: Image.Image) -> bool:
    """Return whether an image has over 8 bits a value. A file must be open, and not yet loaded."""
    if isinstance(image, TiffHeader):
        return image.is_deep
    if image.mode.startswith(("I", "F")):  # grey, as integers of 16 or 32 bits or as floats
        return True
    if not isinstance(image, ImageFile.ImageFile) or image.mode not in ("L", "RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        tags = image.getexif()
        is_signed = np.max(tags.get(Tag.SampleFormat, UNSIGNED_SAMPLES)) != UNSIGNED_SAMPLES
        return bool(np.max(tags.get(Tag.BitsPerSample, 1)) > 8 or is_signed)
    if image.format == "PNG" and image.fp and image.mode != "L":
        image.fp.seek(PNG_DEPTH_OFFSET)
        return image.fp.read(1) == bytes([16])
    return image.format == "PPM" and _ppm_maximum(image) > 255


def needs_tifffile(image: ImageFile.ImageFile) -> bool:
    """Return whether this is a TIFF of which Pillow would lose bits or bands."""
    if image.format != "TIFF":
        return False
    if is_deep(image) or isinstance(image, TiffHeader):
        return True
    tags = image.getexif()
    is_grey = tags.get(Tag.PhotometricInterpretation) in GREY_PHOTOMETRICS
    bands = tags.get(Tag.SamplesPerPixel, 1)
    # Pillow divides such colours by their alpha, which may be no transparency.
    is_premultiplied = tags.get(Tag.ExtraSamples) in (ASSOCIATED_ALPHA, (ASSOCIATED_ALPHA,))
    return bands > MAX_BANDS or is_premultiplied or (is_grey and bands > len(image.getbands()))


def _ppm_maximum(image: ImageFile.ImageFile) -> int:
    """Return the value that stands for white in a binary PPM."""
    decoder, _, _, arguments = image.tile[0]
    return arguments[-1] if decoder == "ppm" and isinstance(arguments, tuple) else 255


def _check_bands(page: "TiffPage") -> None:
    """Refuse a TIFF in which it is unknown which bands make the picture."""
    bands = page.samplesperpixel
    is_rgb = page.photometric == RGB_PHOTOMETRIC
    is_plain = page.photometric in GREY_PHOTOMETRICS or is_rgb
    if not is_plain or page.dtype is None or page.dtype.kind not in "uif" or page.imagedepth > 1:
        raise ValueError("it is a kind of TIFF that is not read. Save it as grey or RGB")
    if bands > (MAX_STORED_BANDS if is_rgb else MAX_BANDS) or (
        bands == 2 and not _last_band_is_alpha(page)
    ):
        raise ValueError(
            f"it has {bands} bands, and a picture is grey or red, green and blue. Save the band "
            "or the three that you want, as with `gdal_translate -b 4 -b 3 -b 2`"
        )


def _last_band_is_alpha(page: "TiffPage") -> bool:
    is_marked = page.extrasamples[-1:] in ((ASSOCIATED_ALPHA,), (UNASSOCIATED_ALPHA,))
    return is_marked and page.samplesperpixel <= MAX_BANDS


# Pixels


def read_tiff(file: BinaryIO) -> tuple[RawImage, int]:
    """Return a TIFF's first page as it is stored, and its orientation."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file, name="image") as tiff:
        page = tiff.pages.first
        _check_bands(page)
        # The axes are separate bands, depth, height, width and interleaved bands.
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        bands = planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0)
        raw = of_bands(
            bands[..., :MAX_BANDS],
            last_is_alpha=_last_band_is_alpha(page),
            is_tiff=True,
            profile=page.iccprofile,
        )
        try:
            has_more = not tiff.pages[1].aspage().subfiletype & PREVIEW_OR_MASK
        except Exception:  # there is none, or damage after the first page leaves that one readable
            has_more = False
        if page.photometric == WHITE_IS_ZERO and raw.values.dtype.kind == "u":
            raw = replace(raw, black=2**page.bitspersample - 1)
        is_premultiplied = ASSOCIATED_ALPHA in page.extrasamples
        raw = replace(raw, is_premultiplied=is_premultiplied, has_several_frames=has_more)
        return raw, page.tags.valueof(Tag.Orientation, 1)


def needs_own_reader(image: ImageFile.ImageFile) -> bool:
    """Return whether this is a PNG, PGM or PPM whose deep values Pillow would change."""
    if image.format == "PPM":
        return _ppm_maximum(image) > 255
    return image.mode in ("RGB", "RGBA") and is_deep(image)


def read_png_or_ppm(image: ImageFile.ImageFile, file: BinaryIO) -> RawImage:
    """Return the values as they are stored. `image` is the file's header."""
    if image.format == "PNG":
        import imagecodecs

        file.seek(0)
        return of_bands(imagecodecs.png_decode(file.read()), profile=image.info.get("icc_profile"))
    file.seek(image.tile[0].offset)  # a PPM is only its header and its big-endian values
    count = image.height * image.width * len(image.getbands())
    values = np.frombuffer(file.read(2 * count), ">u2", count).astype(np.uint16)
    stored = of_bands(values.reshape(image.height, image.width, -1))
    return replace(stored, white=_ppm_maximum(image))


def with_white_at_16_bits(image: RawImage) -> RawImage:
    """Return the image as a viewer takes it, in which a stated white becomes 65,535."""
    if image.white is None:
        return image
    scaled = (image.values / image.white * MAX_16_BITS).round().clip(max=MAX_16_BITS)
    return replace(image, values=scaled.astype(np.uint16), white=None)
