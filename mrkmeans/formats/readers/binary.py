"""Binary primitives: bounded reads of blocks whose stored length may be corrupt, and base-128 varints.

Avro and the Protocol Buffers message in ORC's footer both use these varints.
"""

from typing import Any, BinaryIO

# Writers produce blocks of a few megabytes at most. A far larger length is corrupt and must not be allocated.
MAX_CONTAINER_BLOCK_BYTES = 256 << 20
# The usual size of a block, and small enough to allocate for every record.
BLOCK_READ_BYTES = 64 << 10
TRUNCATED_DATA_MESSAGE = "the data is truncated"


def read_exact_bytes(stream: BinaryIO, size: int) -> bytes:
    if not 0 <= size <= MAX_CONTAINER_BLOCK_BYTES:
        raise OSError(f"invalid block length {size}, expected 0 to {MAX_CONTAINER_BLOCK_BYTES}")
    if len(data := stream.read(size)) < size:
        raise EOFError(TRUNCATED_DATA_MESSAGE)
    return data


def read_bounded_stream(stream: Any) -> bytes:
    """Return the entire output of a decompressor for one block. Raise OSError above MAX_CONTAINER_BLOCK_BYTES."""
    data = bytearray()
    while chunk := stream.read(BLOCK_READ_BYTES):
        data += chunk
        if len(data) > MAX_CONTAINER_BLOCK_BYTES:
            raise OSError(f"a block exceeds the limit of {MAX_CONTAINER_BLOCK_BYTES >> 20} MiB")
    return bytes(data)


def read_varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            raise EOFError(TRUNCATED_DATA_MESSAGE)
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("a varint is longer than 10 bytes")


def decode_zigzag(number: int) -> int:
    """Decode a signed integer from zigzag order: 0, -1, 1, -2..."""
    return (number >> 1) ^ -(number & 1)
