import functools
import gzip
import hashlib
import http.server
import pickle
import re
import shutil
import struct
import threading
import unicodedata

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from cola_learn.data import cifar, files, har, mnist, synthetic, text
from tests.support import data_folder

IMAGES = "train-images-idx3-ubyte.gz"
POEM = "Déjà vu, naïve café.\nA second line.\n" * 5


def assert_same(arrays, expected):
    for actual, wanted in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_the_official_mnist_has_its_known_contents():
    x_train, y_train, x_test, y_test = mnist.read_mnist(data_folder("mnist"))
    assert (x_train.shape, x_test.shape) == ((60_000, 28, 28), (10_000, 28, 28))
    assert (y_train[:5].tolist(), y_test[:5].tolist()) == ([5, 0, 4, 1, 9], [7, 2, 1, 0, 4])
    assert x_train.mean() / 255 == pytest.approx(0.1307, abs=1e-4)


@pytest.mark.parametrize("form", ["unpacked", "unpacked under its old name", "dotted", "nested", "zip", "gztar"])
def test_a_folder_reads_the_same_however_it_is_packed(digits, tmp_path, form):
    expected, folder = mnist.read_mnist(digits), tmp_path / "other [1]"
    (folder / "MNIST" / "raw").mkdir(parents=True)
    if form in ("zip", "gztar"):
        assert_same(mnist.read_mnist(tmp_path / shutil.make_archive(folder / "all", form, digits)), expected)
    else:
        for path in digits.iterdir():
            names = {
                "unpacked": path.stem,
                "dotted": path.stem.replace("-idx", ".idx"),
                "nested": f"MNIST/raw/{path.stem}",
            }
            (folder / names.get(form, path.name)).write_bytes(gzip.decompress(path.read_bytes()))
    assert_same(mnist.read_mnist(folder), expected)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda packed: packed[:-20], "cut short"),
        (lambda packed: gzip.decompress(packed)[:-1], "cut short"),
        (lambda packed: b"", "not an IDX file"),
        (lambda packed: b"<html>Not found</html>", "not an IDX file"),
        (lambda packed: b"\0\0\x08\x03" + b"\xff" * 20, "header says .4294967295"),
        (lambda packed: b"\0\0\x08\x03" + struct.pack(">3I", 1, 6, 5) + bytes(30), "1 images"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(digits, damage, cause):
    (digits / IMAGES).write_bytes(damage((digits / IMAGES).read_bytes()))
    with pytest.raises(ValueError, match=f"{IMAGES}.*{cause}"):
        mnist.read_mnist(digits)


def test_a_missing_file_and_two_candidates_are_both_refused(digits, tmp_path):
    shutil.copytree(digits, tmp_path / "fashion")
    with pytest.raises(ValueError, match="found both"):
        mnist.read_mnist(tmp_path)
    (digits / IMAGES).unlink()
    with pytest.raises(FileNotFoundError, match="does not hold train-images-idx3-ubyte"):
        mnist.read_mnist(digits)


def test_a_file_that_unpacks_past_the_limit_is_refused(digits, monkeypatch):
    monkeypatch.setattr(files, "MOST_BYTES", 1000)
    with pytest.raises(ValueError, match="more than 1,000 bytes"):
        mnist.read_mnist(digits)


@pytest.fixture
def cache(digits, tmp_path, monkeypatch):
    """The cache, with MNIST's address pointed at a loopback server of `digits`."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=digits)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        checksums = {name: "md5:" + hashlib.md5((digits / name).read_bytes()).hexdigest() for name in mnist.CHECKSUMS}
        monkeypatch.setattr(mnist, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(mnist, "CHECKSUMS", checksums)
        monkeypatch.setenv("COLA_KERNELS_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path / "cache" / "mnist"
        server.shutdown()


def test_data_is_downloaded_once_and_a_damaged_copy_is_replaced(digits, cache):
    expected = mnist.read_mnist(digits)
    assert_same(mnist.read_mnist(), expected)
    (cache / IMAGES).write_bytes(b"damaged")
    assert_same(mnist.read_mnist(), expected)
    (digits / IMAGES).unlink()
    assert_same(mnist.read_mnist(), expected)


@pytest.mark.parametrize("fault", [lambda path: path.write_bytes(b"half a file"), lambda path: path.unlink()])
def test_a_broken_download_leaves_nothing_behind(digits, cache, command, fault):
    fault(digits / IMAGES)
    assert f"cannot download {mnist.URL}{IMAGES}" in command.error("train", "row-mnist")
    assert not list(cache.iterdir())


def test_the_advice_after_a_failed_download_names_files_that_can_be_read(cache, tmp_path, monkeypatch, command):
    monkeypatch.setattr(text, "WIKITEXT_URL", mnist.URL)
    names = re.findall(r"http\S+ as (\S+)", command.error("train", "wikitext-2"))
    for name in names:
        (tmp_path / name).write_text(name + POEM, encoding="utf-8")
    assert text.read_wikitext(tmp_path) == [f"{part}.txt{POEM}".encode() for part in ("train", "valid", "test")]


@pytest.mark.parametrize(
    "saved", [POEM.encode("utf-8-sig"), *(POEM.replace("\n", end).encode() for end in ("\r\n", "\r"))]
)
def test_text_reads_the_same_with_a_bom_or_other_line_ends(saved):
    assert text.read_text(files.File("poem", saved)) == POEM.encode()


@pytest.mark.parametrize("saved", [POEM.encode("cp1252"), POEM.encode("utf-16"), ("plain " * 30).encode("utf-16-le")])
def test_text_in_another_encoding_is_refused(saved):
    with pytest.raises(ValueError, match=r"poem.*save it as UTF-8"):
        text.read_text(files.File("poem", saved))


def test_text_reads_the_same_with_accents_apart_from_their_letters():
    assert text.read_text(files.File("poem", unicodedata.normalize("NFD", POEM).encode())) == POEM.encode()


def test_bytes_outside_the_vocabulary_share_one_id():
    assert text.encode(b"abzca!", list(b"abc")).tolist() == [0, 1, 3, 2, 0, 3]


def test_the_official_texts_have_the_checksums_that_downloads_are_held_to():
    texts = text.read_ptb(data_folder("ptb")) + text.read_wikitext(data_folder("wikitext-2"))
    checksums = text.PTB_CHECKSUMS | text.WIKITEXT_CHECKSUMS
    assert ["md5:" + hashlib.md5(each).hexdigest() for each in texts] == list(checksums.values())


def python2_batch(pixels, labels):
    """The opcodes that Python 2 and NumPy wrote into the official files."""

    def string(content):
        return b"T" + struct.pack("<I", len(content)) + content

    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K%cM\x00\x0c\x86" % len(
        labels
    )
    array += b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89"
    listed = b"](" + b"".join(b"K%c" % label for label in labels) + b"e"
    return (
        b"\x80\x02}(" + string(b"data") + array + string(pixels.tobytes()) + b"tb" + string(b"labels") + listed + b"u."
    )


@pytest.mark.parametrize("version", ["binary", "python"])
def test_cifar10_reads_in_both_versions_and_trains(tmp_path, command, version):
    rng = np.random.default_rng(0)
    pixels, labels = rng.integers(256, size=(6, 2, 3072), dtype=np.uint8), rng.integers(10, size=(6, 2), dtype=np.uint8)
    for name, x, y in zip([*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"], pixels, labels, strict=True):
        if version == "binary":
            (tmp_path / f"{name}.bin").write_bytes(np.column_stack([y, x]).tobytes())
        else:
            (tmp_path / name).write_bytes(python2_batch(x, y))
    x_train, y_train, x_test, y_test = cifar.read_cifar10(tmp_path)
    assert_same([y_train, y_test], [labels[:5].ravel(), labels[5]])
    assert_same([x_train[3, 4, 7], x_test[0, 31, 0]], [pixels[1, 1, 4 * 32 + 7 :: 1024], pixels[5, 0, 31 * 32 :: 1024]])
    assert command.result("train", "row-cifar10", "--data", tmp_path, "--epochs", 1, "--hidden", 4)["steps"] == 32


def test_a_cifar10_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ValueError, match="not a CIFAR-10 batch"):
        cifar._read_batch(files.File("data_batch_1", pickle.dumps({b"data": Trap(), b"labels": [1]})))
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def windows(tmp_path):
    """Windows, and a folder that holds them in UCI HAR's layout."""
    x = np.random.default_rng(0).standard_normal((6, 128, 9), np.float32)
    for part in ("train", "test"):
        signals = tmp_path / "inner" / "UCI HAR Dataset" / part / "Inertial Signals"
        signals.mkdir(parents=True)
        np.savetxt(signals.parent / f"y_{part}.txt", range(1, 7), "%d")
        for channel, name in enumerate(har.CHANNELS):
            np.savetxt(signals / f"{name}_{part}.txt", x[..., channel], "%16.8e", "", "\r\n")
    return x, tmp_path / "inner"


def test_har_reads_from_its_folder_and_from_the_zip_within_a_zip_that_uci_serves(windows, tmp_path, command):
    x, folder = windows
    shutil.make_archive(tmp_path / "outer" / "UCI HAR Dataset", "zip", folder)
    for source in (folder, tmp_path / shutil.make_archive(tmp_path / "download", "zip", tmp_path / "outer")):
        assert_same(har.read_har(source), [x, range(6)] * 2)
    assert command.result("train", "har", "--data", folder, "--epochs", 1, "--hidden", 4)["steps"] == 128


def test_a_har_file_that_is_cut_short_is_named(windows):
    path = next(windows[1].rglob("body_gyro_y_test.txt"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"body_gyro_y_test\.txt is not .* 128 numbers to a line"):
        har.read_har(windows[1])


def test_adding_marks_one_value_in_each_half():
    x, y = synthetic.adding(100, 50, 0)
    assert (x[..., 1].reshape(100, 2, 25).sum(-1) == 1).all()
    np.testing.assert_allclose(y[:, 0], x.prod(-1).sum(1))


def test_delayed_xor_compares_the_first_sign_with_the_last():
    x, y = synthetic.delayed_xor(100, 20, 0)
    np.testing.assert_array_equal(y, x[:, 0, 0] * x[:, -1, 0] < 0)


def test_copy_shows_its_items_then_blanks_then_a_cue_for_each():
    x, y = synthetic.copy(50, 7, 0)
    np.testing.assert_array_equal(x, np.hstack([y, np.full((50, 7), 9), np.full((50, 5), 8)]))
    assert set(y.ravel()) == set(range(8))


def test_evidence_asks_which_side_had_more_cues():
    x, y = synthetic.evidence(200, 100, 0)
    cues = x[:, :42, :20].reshape(200, 7, 6, 2, 10).any((2, 4))
    assert (cues.sum(2) == 1).all() and not x[:, 42:, :20].any() and not x[:, :90, 30:].any()
    np.testing.assert_array_equal(y, cues[..., 1].sum(1) > 3)


def test_lorenz_follows_scipys_solution():
    def slope(time, p):
        return 10 * (p[1] - p[0]), p[0] * (28 - p[2]) - p[1], p[0] * p[1] - 8 / 3 * p[2]

    exact = solve_ivp(slope, (0, 1.1), (1, 1, 1), t_eval=np.arange(1, 51) * 0.02, rtol=1e-9).y.T
    np.testing.assert_allclose(synthetic.lorenz(50, settle=0), (exact - exact.mean(0)) / exact.std(0), atol=5e-3)
