"""What every reader of boxes returns: the objects that the label files list, not yet checked against the images."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from resnetkit.core.errors import UnreadableImage, counted
from resnetkit.core.problems import Problem
from resnetkit.data import decode
from resnetkit.data.objects import Outline, UnusableLabels
from resnetkit.data.sources.protocol import ImageSource

UNNAMED_CLASS = "object"  # for formats that can list boxes with no class

Corners = tuple[float, float, float, float]  # left, top, right, bottom
Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Box:
    label: str
    corners: Corners
    difficult: bool = False
    crowd: bool = False
    outline: Outline | None = None
    rotated: bool = False  # whether `corners` is the upright box around a rotated one


@dataclass(frozen=True)
class LabelledImage:
    """One image, as its label file describes it."""

    image: str  # relative to the root, as is the label file
    label_file: str
    split: str | None
    boxes: list[Box]
    stated_size: tuple[float, float] | None = None  # the image's size, if the label file gives it
    normalised: bool = False  # whether coordinates are shares of the image's sides, and not pixels
    instances: Path | None = None  # a PNG with one value for each object
    id: int | str | None = None
    labels: tuple[str, ...] = ()  # of the whole image; they count only if no image has a box


@dataclass
class Listing:
    root: Path
    layout: str  # as users call it
    label_files: list[str] = field(default_factory=list)  # the evidence for the layout
    entries: list[LabelledImage] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    category_ids: dict[str, int] = field(default_factory=dict)
    groups: dict[str, str] = field(default_factory=dict)  # by image
    predicted: list[str] = field(default_factory=list)  # the images whose boxes `predict` wrote
    source: ImageSource | None = None  # where the images are, if they are not files under `root`
    choose_by: str | None = (
        None  # the path under `root` that, given as DATA, selects these labels alone
    )
    rules_out_folders: bool = (
        False  # whether the labels show that the folders around the images are not classes
    )
    unnamed_classes: Problem | None = None
    _unused: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def report(self, kind: str, path: str, detail: str) -> None:
        self.problems.append(Problem(kind, path, detail))

    def unused(self, label_file: str, what: str) -> None:
        """Record something that the file says and that is not read. Each `what` becomes one problem."""
        self._unused[what][label_file] += 1

    def unnamed(
        self,
        label_file: str,
        detail: str = f"some objects have no class, so they are '{UNNAMED_CLASS}'",
    ) -> None:
        """Report, once for the whole data set, that classes have no names."""
        self.unnamed_classes = self.unnamed_classes or Problem(
            "unnamed-classes", label_file, detail
        )

    def all_problems(self) -> list[Problem]:
        problems = self.problems + ([self.unnamed_classes] if self.unnamed_classes else [])
        for what, places in self._unused.items():
            count = (
                f" ({places.total():,} in {counted(len(places), 'file')})"
                if places.total() > 1
                else ""
            )
            problems.append(Problem("ignored", next(iter(places)), f"not used: {what}{count}"))
        return problems

    @contextmanager
    def reading(self, label_file: str, image: str = "its image") -> Iterator[None]:
        """Turns a fault in one image's labels into a problem, so that the other images are still read."""
        try:
            yield
        except UnusableLabels as fault:
            self.report("bad-labels", label_file, f"{fault}, so {image} is left out")

    def measure(self, image: str) -> tuple[Size, int]:
        """The size that the image is stored at, and its EXIF orientation."""
        if self.source is None:
            return decode.measure(self.root / image)
        if self.source.in_memory:
            return self.source.image(image).size, 1
        try:
            with self.source.open(image) as file:
                return decode.measure(decode.Upload(image, file))
        except OSError as error:
            raise UnreadableImage(image, error.strerror or str(error)) from error

    def size(self, image: str, stated: tuple[float | None, float | None] = (None, None)) -> Size:
        """The size of the picture that the labels were drawn on: the stated one, or else that of the upright image."""
        width, height = stated
        if width and height and width >= 1 and height >= 1 and width * height <= decode.MAX_PIXELS:
            return round(width), round(height)
        try:
            return decode.upright_size(*self.measure(image))
        except UnreadableImage as error:
            raise UnusableLabels(f"{image} cannot be read ({error.reason})") from None
