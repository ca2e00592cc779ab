"""The two calls of the safetensors library that `models.py` makes, for `scripts/test --quick`, which lacks it."""

import json
from pathlib import Path


def save_file(arrays, path, metadata):
    """Writes arrays of int16."""
    header, data = {"__metadata__": metadata}, b""
    for name, array in sorted(arrays.items()):
        assert array.dtype == "<i2"
        header[name] = {"dtype": "I16", "shape": array.shape, "data_offsets": [len(data), len(data) + array.nbytes]}
        data += array.tobytes()
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def deserialize(file):
    """Each tensor's name, with its `dtype`, `shape` and `data`."""
    header_end = 8 + int.from_bytes(file[:8], "little")
    header, data = json.loads(file[8:header_end]), memoryview(file)[header_end:]
    header.pop("__metadata__", None)
    return [(name, entry | {"data": data[slice(*entry["data_offsets"])]}) for name, entry in header.items()]
