"""AEDAT 2.0 and 3.1, the event files of jAER and cAER. Each function returns the arrays t (microseconds), p, y and x.

Tonic's decoder is not used for them, because it turns packets of every type, and invalid events, into pixels.
"""

import io
import struct

import numpy as np

Events = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]

SYNC_EVENT = 0x8000  # in a DVS128's address: a pulse on its external input, not a pixel
PACKET_HEADER = struct.Struct("<2H6I")
POLARITY_PACKET = 1


def read_dvs128(content: bytes) -> Events:
    """AEDAT 2.0 from a DVS128, which stores its columns mirrored and ON as 0. Rows count from the top."""
    start = _data_start(content, b"2")
    if (len(content) - start) % 8:
        raise ValueError("it ends inside an event")
    events = np.frombuffer(content, ">u4", offset=start).reshape(-1, 2).astype(np.int64)
    address, t = events[events[:, 0] & SYNC_EVENT == 0].T
    return t, 1 - (address & 1), 127 - (address >> 8 & 127), 127 - (address >> 1 & 127)


def read_packets(content: bytes) -> Events:
    """The valid polarity events of AEDAT 3.1."""
    start = _data_start(content, b"3.1")
    if b"#Format: RAW" not in content[:start] and b"#Format:" in content[:start]:
        raise ValueError("its packets are compressed, expected the format RAW")
    packets, epochs = [b""], [0]
    while start < len(content):
        kind, _, size, _, overflows, capacity, count, _ = PACKET_HEADER.unpack_from(content, start)
        first = start + PACKET_HEADER.size
        start = first + size * capacity
        if start > len(content):
            raise ValueError("it ends inside a packet")
        if kind == POLARITY_PACKET:
            if size != 8 or count > capacity:
                raise ValueError(f"a packet of {capacity} events claims {count} of {size} bytes each")
            packets.append(content[first : first + size * count])
            epochs.append(overflows << 31)
    address, t = np.frombuffer(b"".join(packets), "<u4").reshape(-1, 2).astype(np.int64).T
    t += np.repeat(epochs, [len(packet) // 8 for packet in packets])
    valid = address & 1 == 1
    address, t = address[valid], t[valid]
    return t, address >> 1 & 1, address >> 2 & 0x7FFF, address >> 17 & 0x7FFF


def _data_start(content: bytes, version: bytes) -> int:
    """Where the header's lines end."""
    if not content.startswith(b"#!AER-DAT" + version):
        raise ValueError(f"it starts {content[:16]!r}")
    stream = io.BytesIO(content)
    while content.startswith(b"#", stream.tell()):
        if stream.readline().startswith(b"#!END-HEADER"):
            break
    return stream.tell()
