"""JAX and Paddle. Each runs this file in a process of its own, since they start threads and take over signals."""

import ctypes
import gc
import os
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import mega_loader
import ml_dtypes
import numpy as np
import pytest
from mega_loader import DType, load_state_dict, load_tensor, mega_open
from support.models import write_raw

COMMON = {
    "BOOL": "bool",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}
RARE = {"F8_E8M0": "float8_e8m0fnu", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
INDICES = np.s_[1, ::-1, (..., None, -1), np.s_[1:, 3:0:-2], 2:2, (2, 3)]


def write(path, tensors):
    """The data starts on a page, so that it can be borrowed."""
    return write_raw(path, tensors, 16384)


def check_dtypes(framework, dtypes, describe):
    """`describe` gives a tensor's dtype by name, and its bytes."""
    rng, arrays = np.random.default_rng(0), {}
    for dtype, name in dtypes.items():
        kind = np.dtype(getattr(ml_dtypes, name, name))
        for shape in [(3, 4), (), (2, 0)]:
            data = rng.integers(0, 2 if dtype == "BOOL" else 256, int(np.prod(shape)) * kind.itemsize, np.uint8)
            arrays[f"{dtype} {shape}"] = data.view(kind).reshape(shape)
    path = write("all.safetensors", {name: (name.split()[0], a.shape, a.tobytes()) for name, a in arrays.items()})
    pairs = [(name, tensor, arrays[name]) for name, tensor in load_state_dict(path, framework=framework).items()]
    assert len(pairs) == len(arrays)
    with mega_open(path, framework) as opened:
        for name in (name for name in arrays if arrays[name].size > 1):
            pairs += [(f"{name} {index}", opened.get_slice(name)[index], arrays[name][index]) for index in INDICES]
        joined = opened.fb.get_multi_cols(["F32 (3, 4)"] * 2, 1).get_raw()
        pairs.append(("joined", joined, np.tile(arrays["F32 (3, 4)"], 2)))
        pairs.append(("cast", opened.fb.get_tensor("I8 (3, 4)", "cpu", DType.F32), arrays["I8 (3, 4)"].astype("f4")))
    gc.collect()
    for name, tensor, array in pairs:
        assert (tuple(tensor.shape), *describe(tensor)) == (array.shape, array.dtype.name, array.tobytes()), name


def check_no_copy(framework, address):
    path = write("one.safetensors", {"w": ("BF16", [64, 64], bytes(8192))})
    tensor = load_state_dict(path, framework=framework, borrow=True)["w"]
    gc.collect()
    mapped = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(path)]
    assert any(address(tensor) in range(*(int(end, 16) for end in span.split("-"))) for span in mapped)


def check_jax():
    import jax

    def describe(array):
        assert isinstance(array, jax.Array)
        return array.dtype.name, np.asarray(array).tobytes()

    def check_packed():
        path = write("f4.safetensors", {"w": ("F4", [2, 4], bytes([0x21, 0x43, 0xA9, 0xF7]))})
        values = np.array([[0.5, 1, 1.5, 2], [-0.5, -1, 6, -6]])
        with mega_open(path, "jax") as opened:
            assert opened.get_tensor("w").dtype == jax.numpy.float4_e2m1fn
            for index in np.s_[..., (1, 1), np.s_[:, 1:], np.s_[:, ::-1], 1:1]:
                assert np.asarray(opened.get_slice("w")[index]).astype("f8").tolist() == values[index].tolist()

    wide = write("wide.safetensors", {"w": ("I64", [1], struct.pack("<q", 1 << 40))})
    for dtype in (DType.AUTO, DType.F64):
        with pytest.raises(mega_loader.UnsupportedError, match="JAX_ENABLE_X64"):
            load_tensor(wide, "w", framework="jax", dtype=dtype)
    assert load_tensor(wide, "w", framework="jax", dtype=jax.numpy.float32).tolist() == [1 << 40]
    with jax.enable_x64(True):
        check_dtypes("jax", COMMON | RARE, describe)
    check_packed()
    check_no_copy("jax", lambda array: array.unsafe_buffer_pointer())
    # The route that a tensor on a GPU takes.
    with mock.patch("mega_loader._core.frameworks._is_on_host", return_value=False):
        assert load_tensor(wide, "w", framework="jax", dtype=DType.F32).tolist() == [1 << 40]
        check_dtypes("jax", {name: COMMON[name] for name in ("I8", "F32", "BOOL")}, describe)
        check_packed()


def check_paddle():
    import paddle

    def describe(tensor):
        assert isinstance(tensor, paddle.Tensor) and tensor.is_contiguous()
        # Paddle cannot turn every dtype into a NumPy array.
        size = int(np.prod(tensor.shape)) * tensor.element_size()
        return tensor.dtype.name.lower(), ctypes.string_at(tensor.data_ptr(), size) if size else b""

    check_dtypes("paddle", COMMON, describe)
    check_no_copy("paddle", lambda tensor: tensor.data_ptr())
    path = write("rare.safetensors", {"a": ("F8_E8M0", [1], b"\x7f"), "b": ("F32", [1], struct.pack("<f", 1.5))})
    with pytest.raises(mega_loader.UnsupportedError, match="`a` is F8_E8M0"):
        load_state_dict(path, framework="paddle")
    cast = load_tensor(path, "b", framework="paddle", dtype=paddle.bfloat16)
    assert (cast.dtype, cast.astype("float32").tolist()) == (paddle.bfloat16, [1.5])


@pytest.mark.sampled
@pytest.mark.parametrize("framework", ["jax", "paddle"])
def test_every_dtype_arrives_exactly_and_with_no_copy(framework):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__, framework]
    done = subprocess.run(command, env=environment | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("framework", ["pt", "numpy"])
def test_six_bit_floats_are_refused_by_name(framework):
    path = write("model.safetensors", {"w": ("F6_E2M3", [4], bytes(3))})
    with pytest.raises(mega_loader.UnsupportedError, match="`w` is F6_E2M3"):
        load_state_dict(path, framework=framework)


def test_pytorch_cannot_cast_packed_floats():
    path = write("model.safetensors", {"w": ("F4", [4], bytes(2))})
    with pytest.raises(mega_loader.UnsupportedError, match="`w` cannot be cast"):
        load_state_dict(path, dtype=DType.F32)


if __name__ == "__main__":
    reached = []

    def refuse_the_network(event, arguments):
        if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
            reached.append(arguments)
            raise PermissionError(event)

    sys.addaudithook(refuse_the_network)
    {"jax": check_jax, "paddle": check_paddle}[sys.argv[1]]()
    assert not reached and "torch" not in sys.modules
