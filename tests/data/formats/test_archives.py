"""A zip or tar archive as DATA."""

import gc
import shutil
import stat
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from container_helpers import contents, opened, png, problems, write_tar
from helpers import as_json, class_folders, finished, picture, python, read, refusal, save
from hypothesis import example, given
from hypothesis import strategies as st
from system_helpers import needs_any_bytes_in_names

from resnetkit import ResnetkitError
from resnetkit.data.parsing import members
from resnetkit.data.sources import scratch as scratch_module

pytestmark = pytest.mark.usefixtures("scratch")
PHOTOS = {"cat/1.png": png(0, 1), "cat/2.png": png(0, 2), "dog/1.png": png(1, 1)}
LABELS = {"all": {"cat/1.png": "cat", "cat/2.png": "cat", "dog/1.png": "dog"}}


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return Path(path)


def table(root):
    for row in range(4):
        save(picture(row % 2, row), root / f"images/{row}.png")
    (root / "labels.csv").write_text(
        "image,label\n" + "".join(f"images/{row}.png,{'ab'[row % 2]}\n" for row in range(4))
    )


def yolo(root):
    """Each label file lies beside its image, as in a WebDataset shard."""
    for row in range(4):
        save(picture(row % 2, row), root / f"{row}.png")
        (root / f"{row}.txt").write_text(f"{row % 2} 0.5 0.5 0.4 0.4\n")
    (root / "classes.txt").write_text("nut\nbolt\n")


def cifar(root):
    root.mkdir()
    np.random.default_rng(0).integers(0, 10, (5, 3073), dtype=np.uint8).tofile(
        root / "test_batch.bin"
    )


@pytest.mark.parametrize(
    "layout", [lambda root: class_folders(root, {"a": 2, "b": 2}), table, yolo, cifar]
)
@pytest.mark.parametrize(
    ("kind", "wrapped"), [("zip", False), ("zip", True), ("tar", False), ("gztar", True)]
)
def test_an_archive_reads_as_its_folder_does(tmp_path, scratch, layout, kind, wrapped):
    layout(tmp_path / "data")
    archive = Path(shutil.make_archive("packed", kind, *((".", "data") if wrapped else ("data",))))
    before = set(tmp_path.rglob("*"))
    (folder, _), (packed, notes) = opened("data"), opened(archive)
    assert (packed.fingerprint(), packed.layout, packed.path) == (
        folder.fingerprint(),
        folder.layout,
        archive,
    )
    assert contents(archive) == contents("data")
    assert set(tmp_path.rglob("*")) == before
    assert tempfile.gettempdir() not in repr((notes, packed.problems))
    del packed
    gc.collect()
    assert scratch() == []


def test_every_compression_and_a_wrong_suffix():
    for method in members.ZIP_METHODS:
        assert read(write_zip(f"{method}.ZIP", PHOTOS, method)) == LABELS
    for name, mode in {
        "a.tgz": "w:gz",
        "a.tar.bz2": "w:bz2",
        "a.tar.xz": "w:xz",
        "a.tar.gz": "w",
        "a.zip": "w",
    }.items():
        assert read(write_tar(name, PHOTOS, mode)) == LABELS
    assert read(write_zip("zip.tar", PHOTOS)) == LABELS


def test_what_macos_and_windows_write():
    mac = {f"pets/{name}": content for name, content in PHOTOS.items()}
    mac |= {"__MACOSX/pets/cat/._1.png": "x", "pets/.DS_Store": "x", "pets/cat/._1.png": "x"}
    windows = {name.replace("/", "\\"): content for name, content in PHOTOS.items()}
    for archive in (
        write_zip("mac.zip", mac),
        write_tar("mac.tar", mac),
        write_zip("windows.zip", windows),
    ):
        assert (read(archive), problems(archive)) == (LABELS, set())


@pytest.mark.parametrize(("encoding", "doubted"), [("utf-8", False), ("cp437", True)])
def test_names_without_the_utf8_flag(encoding, doubted):
    stand_in = "x" * len("café".encode(encoding))
    archive = write_zip("a.zip", {f"{stand_in}/1.png": png(0), "tea/1.png": png(1)})
    archive.write_bytes(
        archive.read_bytes().replace(f"{stand_in}/".encode(), "café/".encode(encoding))
    )
    assert opened(archive)[0].classes == ("café", "tea")
    assert bool(problems(archive)) == doubted


@needs_any_bytes_in_names
def test_a_tar_whose_names_are_not_utf8():
    archive = write_tar("a.tar", PHOTOS | {"dog/caf\udce9.png": png(1)})
    assert len(contents(archive)["all"]) == 4


@pytest.mark.parametrize("name", ["dog/12:30.png", "dog/nul.png", "dog./2.png", "dog/why?.png"])
def test_on_windows_an_image_with_a_reserved_path_is_refused(monkeypatch, name):
    monkeypatch.setattr("resnetkit.core.files.IS_WINDOWS", True)
    message = refusal("check", write_zip("a.zip", PHOTOS | {name: png(1)}))
    assert f"{name!r}, whose path Windows does not allow" in message


@pytest.mark.parametrize("name", ["dog/1.png:Zone.Identifier", "dog/Icon\r"])
def test_on_windows_another_file_with_a_reserved_path_is_left_out(monkeypatch, name):
    monkeypatch.setattr("resnetkit.core.files.IS_WINDOWS", True)
    archive = write_zip("a.zip", PHOTOS | {name: "clutter"})
    assert (read(archive), problems(archive)) == (LABELS, {("ignored", name)})


@pytest.mark.parametrize(
    "name", ["../out.png", "cat/../../out.png", "{}/out.png", "..\\out.png", "C:/out.png"]
)
@pytest.mark.parametrize("write", [write_zip, write_tar])
def test_a_member_that_leads_outside_is_refused(tmp_path, name, write):
    assert "leads outside the archive" in refusal(
        "check", write("a.zip", PHOTOS | {name.format(tmp_path): png(0)})
    )
    assert not [*tmp_path.rglob("out.png"), *Path(tempfile.gettempdir()).rglob("out.png")]


def test_links_are_never_followed_out_of_the_archive(tmp_path):
    private = save(picture(2, 0), tmp_path / "private/1.png")
    links = {
        "bird": (tarfile.SYMTYPE, str(private.parent)),
        "bird/new.png": png(2, 5),
        "cat/soft.png": (tarfile.SYMTYPE, str(private)),
        "cat/hard.png": (tarfile.LNKTYPE, "../" * 20 + str(private)),
        "cat/pipe.png": (tarfile.FIFOTYPE, ""),
        "dog/2.png": (tarfile.SYMTYPE, "../dog/1.png"),
        "dog/3.png": (tarfile.LNKTYPE, "dog/1.png"),
    }
    archive = write_tar("a.tar", PHOTOS | links)
    assert problems(archive) == {
        ("ignored", name) for name in ("bird", "cat/soft.png", "cat/hard.png", "cat/pipe.png")
    }
    assert contents(archive)["all"].count((png(1, 1), "dog")) == 3
    assert list(private.parent.iterdir()) == [private]
    link = zipfile.ZipInfo("cat/soft.png")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert problems(write_zip("a.zip", PHOTOS | {link: str(private)})) == {
        ("ignored", "cat/soft.png")
    }


def test_the_limits_hold_on_real_bytes(monkeypatch, scratch):
    monkeypatch.setattr(scratch_module, "ALLOWANCE_BYTES", 10**5)
    large = PHOTOS | {"cat/zeros.png": bytes(3 * 10**6)}
    copies = {"dog/0.png": bytes(90_000)} | {
        f"cat/{n}.png": (tarfile.LNKTYPE, "dog/0.png") for n in range(9)
    }
    for archive in (
        write_zip("a.zip", large),
        write_tar("a.tgz", large, "w:gz"),
        write_tar("b.tgz", copies, "w:gz"),
    ):
        assert "the limit for a file of its size" in refusal("check", archive)
    lying = Path("lying.zip")
    lying.write_bytes(
        Path("a.zip").read_bytes().replace(struct.pack("<I", 3 * 10**6), struct.pack("<I", 10))
    )
    assert "lying.zip is damaged" in refusal("check", lying)
    assert "nested more than 64 deep" in refusal(
        "check", write_zip("deep.zip", {"a/" * 70 + "1.png": png(0)})
    )
    assert "implausibly long" in refusal(
        "check", write_tar("long.tgz", {"a" * 2_000_000: ""}, "w:gz")
    )
    monkeypatch.setattr(members, "MAX_MEMBERS", 2)
    for archive in (write_zip("many.zip", PHOTOS), write_tar("many.tar", PHOTOS)):
        assert "more than 2 members" in refusal("check", archive)
    gc.collect()
    assert scratch() == []


def test_archives_that_cannot_be_read_are_refused_by_name():
    content = bytearray(write_zip("a.zip", PHOTOS).read_bytes())
    content[content.index(b"PK\1\2") + 8] |= 1
    Path("secret.zip").write_bytes(content)
    assert "secret.zip is encrypted" in refusal("check", "secret.zip")
    Path("page.zip").write_text("<html>Sign in</html>")
    assert "page.zip is damaged" in refusal("check", "page.zip")
    Path("a.7z").write_bytes(b"7z")
    assert "zip and tar are" in refusal("check", "a.7z")
    assert "empty.zip holds no images" in refusal("check", write_zip("empty.zip", {}))


def test_a_tar_that_is_cut_between_members_is_not_taken_for_a_whole_one():
    with tarfile.open(write_tar("a.tar", PHOTOS)) as tar:
        last = tar.getmembers()[-1].offset
    Path("cut.tar").write_bytes(Path("a.tar").read_bytes()[:last])
    assert "cut.tar is damaged" in refusal("check", "cut.tar")


def test_a_path_may_lead_into_an_archive():
    write_zip(
        "outer.zip", {"train.zip": write_zip("inner.zip", PHOTOS).read_bytes(), "notes.md": "Hello"}
    )
    assert f"such as {Path('outer.zip/train.zip')}" in refusal("check", "outer.zip")
    assert read("outer.zip/train.zip") == LABELS
    assert "outer.zip has no test.zip" in refusal("check", "outer.zip/test.zip")


def test_an_unreadable_image_is_named_within_the_archive():
    found = as_json("check", archive := write_zip("a.zip", PHOTOS | {"dog/2.png": "text"}))
    assert [one["path"] for one in found["problems"] if one["kind"] == "unreadable"] == [
        "dog/2.png"
    ]
    with pytest.raises(ResnetkitError, match=r"^a\.zip/dog/2\.png: not an image"):
        opened(archive)[0].splits["all"].image(3)


def test_processes_share_one_copy_and_a_killed_ones_is_removed(scratch):
    held = opened(write_zip("a.zip", PHOTOS))[0]
    write_zip("b.zip", PHOTOS)
    script = (
        "import os\n"
        "from resnetkit.core.progress import Reporter\n"
        "from resnetkit.data.opening import open_dataset\n"
        "kept = [open_dataset(name, Reporter()) for name in ('a.zip', 'b.zip')]\n"
        "os._exit(0)"
    )
    finished(python("-c", script))
    assert sorted(path.parent.parent.name for path in scratch() if path.name == "2.png") == [
        "a.zip",
        "b.zip",
    ]
    assert read("a.zip") == LABELS
    assert [path.parent.parent.name for path in scratch() if path.name == "2.png"] == ["a.zip"]
    assert held.splits["all"].image(0).size == (40, 32)


def test_a_damaged_archive_is_refused_or_gives_the_same_images():
    outcomes = set()

    @given(st.sampled_from(["zip", "gz", "xz"]), st.integers(0, 10**6), st.integers(0, 255))
    @example("gz", 4, 1)  # the time in gzip's header, which nothing depends on
    def damage(kind, place, change):
        """A change of 0 cuts the file short."""
        path = (
            write_zip("a.zip", PHOTOS) if kind == "zip" else write_tar("a.tar", PHOTOS, f"w:{kind}")
        )
        content = bytearray(path.read_bytes())
        at = place % len(content)
        content[at] ^= change
        path.write_bytes(content if change else content[:at])
        try:
            images = contents(path)
        except ResnetkitError as error:
            assert path.name in str(error)
            outcomes.add("refused")
        else:
            assert images == {"all": sorted((image, name[:3]) for name, image in PHOTOS.items())}
            outcomes.add("read")

    damage()
    assert outcomes == {"read", "refused"}
