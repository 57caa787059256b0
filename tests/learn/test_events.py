"""The event readers, on real N-MNIST and on small files in each set's official formats."""

import re
import shutil
import struct
import sys
import tarfile

import numpy as np
import pytest

from cola_learn.data import aedat, events
from cola_learn.data.events import EVENT_SETS, read_events
from tests.learn import event_files
from tests.support import data_folder

tonic = pytest.importorskip("tonic", reason="needs the events extra")

SAMPLES = [(True, 3), (True, 0), (True, 9), (False, 1), (False, 8)]
FORMATS = [
    ("n-mnist", event_files.n_mnist, "*.bin"),
    ("shd", event_files.shd, "*.h5"),
    ("dvs-gesture", event_files.ibm_gesture, "*.aedat"),
    ("dvs-gesture", event_files.tonic_gesture, "*.npy"),
    ("dvs-cifar10", event_files.cifar_aedat2, "*.aedat"),
    ("dvs-cifar10", event_files.cifar_aedat4, "*.aedat4"),
]
every_format = pytest.mark.parametrize(("name", "write", "files"), FORMATS, ids=[f[1].__name__ for f in FORMATS])


@every_format
def test_every_event_is_counted_in_its_own_bin(name, write, files, tmp_path):
    write(tmp_path, SAMPLES)
    x_train, y_train, x_test, y_test = read_events(name, tmp_path)
    assert (y_train.tolist(), y_test.tolist()) == ([3, 0, 9], [1, 8])
    kind = EVENT_SETS[name]
    for seed, (counts, label) in enumerate(zip([*x_train, *x_test], [*y_train, *y_test], strict=True)):
        t, p, y, x = event_files.recording(label, seed, kind.sensor[2])
        points = np.array([t, 0 * p, 0 * y, x] if name == "shd" else [t, p, y, x]).T
        ends = kind.duration or t.max() + 1, kind.sensor[0], *(kind.pool * np.array(counts.shape[2:]))
        np.testing.assert_array_equal(counts, np.histogramdd(points, counts.shape, [(0, end) for end in ends])[0])


@every_format
@pytest.mark.parametrize("keep", [0, 0.501])
def test_an_empty_or_truncated_file_is_named(name, write, files, keep, tmp_path):
    write(tmp_path, SAMPLES)
    path = min(tmp_path.rglob(files))
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size) // 40 * 40 + 2 * bool(keep)])
    with pytest.raises(ValueError, match=re.escape(f"{path} is empty, cut short or not")):
        read_events(name, tmp_path)


def test_archives_and_their_unpacked_copies_give_each_recording_once(tmp_path):
    event_files.n_mnist(tmp_path / "set", SAMPLES)
    expected = read_events("n-mnist", tmp_path / "set")
    for split in ("Train", "Test"):
        shutil.make_archive(tmp_path / "set" / split.lower(), "zip", tmp_path / "set", split)
    shutil.rmtree(tmp_path / "set" / "Test")
    event_files.put(tmp_path / "set" / "__MACOSX" / "Train" / "3" / "._00007.bin", b"junk")
    np.testing.assert_equal(read_events("n-mnist", tmp_path / "set"), expected)
    whole = shutil.make_archive(tmp_path / "whole", "gztar", tmp_path / "set")
    np.testing.assert_equal(read_events("n-mnist", tmp_path / whole), expected)


def test_counts_above_255_are_kept(tmp_path):
    event_files.n_mnist(tmp_path, SAMPLES)
    (tmp_path / "Train" / "3" / "00000.bin").write_bytes(bytes(5 * 1000))
    assert read_events("n-mnist", tmp_path, steps=1, pool=34).x_train.sum((1, 2, 3, 4)).tolist() == [1000, 300, 300]


def test_another_sensors_file_a_missing_split_and_a_missing_table_are_named(tmp_path):
    event_files.n_mnist(tmp_path, SAMPLES[:3])
    with pytest.raises(FileNotFoundError, match="holds no test recordings of n-mnist"):
        read_events("n-mnist", tmp_path)
    event_files.put(tmp_path / "Test" / "1" / "00001.bin", bytes([200, 1, 0, 0, 0]))
    with pytest.raises(ValueError, match=r"00001\.bin is damaged or from another sensor: its x runs from 200"):
        read_events("n-mnist", tmp_path)
    event_files.ibm_gesture(tmp_path, SAMPLES)
    (tmp_path / "user01_led001_labels.csv").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no user01_led001_labels\.csv"):
        read_events("dvs-gesture", tmp_path)


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ModuleNotFoundError, match=re.escape("cola-kernels[events]")):
        read_events("shd", tmp_path)


@pytest.mark.parametrize("name", EVENT_SETS)
def test_a_download_is_checked_and_saved_under_an_archives_name(name, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setenv("COLA_KERNELS_CACHE", str(tmp_path))
    monkeypatch.setattr("pooch.retrieve", lambda *arguments: asked.append(arguments))
    assert events._download(name) == tmp_path / name
    assert len(asked) == len({file for _, _, file, _ in asked}) == (1 if name == "dvs-cifar10" else 2)
    for url, checksum, file, _ in asked:
        assert re.fullmatch(r"https://\S+ md5:[0-9a-f]{32} \S+\.(zip|tar\.gz)", f"{url} {checksum} {file}")
        assert "figshare" not in url or re.fullmatch(r"https://api\.figshare\.com/v2/file/download/\d+", url)


def test_real_n_mnist_equals_tonics_own_frames():
    archive = data_folder("nmnist") / "nmnist_small.tar.xz"
    x_train, y_train, x_test, _ = read_events("n-mnist", archive, pool=1)
    assert (x_train.shape, len(x_test)) == ((500, 30, 2, 34, 34), 100)
    assert y_train[:8].tolist() == [5, 0, 4, 1, 9, 2, 1, 3]  # MNIST's first labels
    with tarfile.open(archive) as tar:
        raw = tonic.io.read_mnist_file(tar.extractfile(tar.next()), tonic.datasets.NMNIST.dtype, is_stream=True)
    frames = tonic.transforms.ToFrame((34, 34, 2), time_window=10_000, start_time=0)(raw)
    np.testing.assert_array_equal(x_train[0, :29], frames[:29])
    assert x_train[0].sum() == len(raw)


@pytest.mark.parametrize(
    "saved",
    [
        '"class","startTime_usec","endTime_usec"\n4, 1000000, 1240000\n,,\n',
        "sep=;\r\nclass;startTime_usec;endTime_usec\r\n4.0;1.000000e+06;1240000\r\n",
        "User 1\n\nEndTime_usec\tCLASS \tStartTime_usec\tnote\n1240000\t4\t1000000\tfast, wide\n",
    ],
)
def test_a_table_of_gestures_may_be_saved_again(tmp_path, saved):
    event_files.ibm_gesture(tmp_path, SAMPLES)
    table, expected = tmp_path / "user01_led000_labels.csv", read_events("dvs-gesture", tmp_path)
    table.write_text(saved, encoding="utf-8-sig")
    np.testing.assert_equal(read_events("dvs-gesture", tmp_path), expected)
    table.write_text(saved.replace("1240000", "1.24E+06"), encoding="utf-8")
    with pytest.raises(ValueError, match=r"labels\.csv .* whole numbers .*1\.24E\+06"):
        read_events("dvs-gesture", tmp_path)


def test_a_dvs128_address_is_read_as_jaer_shows_it():
    events = [[0, 7], [0x8000, 8], [5 << 8 | 2 << 1 | 1, 9]]  # the second is a pulse on the sync input
    t, p, y, x = aedat.read_dvs128(b"#!AER-DAT2.0\n# a comment\n" + np.array(events, ">u4").tobytes())
    np.testing.assert_equal([t, p, y, x], [[7, 9], [1, 0], [127, 122], [127, 125]])


def test_only_the_valid_polarity_events_of_aedat_3_are_pixels():
    def packet(kind, size, overflows, count, body):
        return struct.pack("<2H6I", kind, 1, size, 4, overflows, len(body) // size, count, count) + body

    on, invalid, off = 3 << 17 | 4 << 2 | 3, 9 << 17 | 2, 5 << 17 | 6 << 2 | 1
    special, inertial = packet(0, 8, 0, 1, struct.pack("<2I", on, 1)), packet(3, 36, 0, 1, b"\x01" * 36)
    pixels = packet(1, 8, 0, 2, struct.pack("<6I", on, 10, invalid, 11, on, 12))  # its third place is unused
    later = packet(1, 8, 1, 1, struct.pack("<2I", off, 5))
    content = b"#!AER-DAT3.1\r\n#Format: RAW\r\n#!END-HEADER\r\n" + special + pixels + inertial + later
    np.testing.assert_equal(aedat.read_packets(content), [[10, 2**31 + 5], [1, 0], [4, 6], [3, 5]])
    with pytest.raises(ValueError, match="compressed"):
        aedat.read_packets(content.replace(b"RAW", b"SerializedTS"))


@pytest.mark.parametrize("first", [2, 4], ids=["dvs-gesture", "dvs-cifar10"])
def test_two_editions_of_a_set_never_pass_as_one(first, tmp_path, command):
    (name, write, _), (_, write_other, _) = FORMATS[first : first + 2]
    one, other = tmp_path / "one", tmp_path / "other"
    for folder, writer in ((one, write), (other, write_other)):
        folder.mkdir()
        writer(folder, SAMPLES)
    with pytest.raises(ValueError, match="whose recordings differ"):
        read_events(name, tmp_path)
    trained = command.run("train", name, "--data", one, "--hidden", 2, "--epochs", 1, "--save", tmp_path / "model")
    assert "3 training and 2 test recordings" in trained.stderr and ".aedat files" in trained.stderr
    assert "learnt from" in command.error("evaluate", tmp_path / "model", "--data", other)


def test_absurd_steps_are_refused_before_anything_is_read(tmp_path):
    with pytest.raises(ValueError, match="steps is 1000000000, expected 1 to"):
        read_events("shd", tmp_path, steps=10**9)
