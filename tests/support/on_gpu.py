"""Runs in a child process that has libcuda, real or fake. It stands where a framework would; argv names a function."""

import ctypes
import gc
import hashlib
import json
import os
import shutil
import signal
import sys
import time

import mega_loader
from mega_loader import _native

cuda = ctypes.CDLL("libcuda.so.1")
Pointer, Size = ctypes.c_void_p, ctypes.c_size_t


def call(name, *arguments):
    assert getattr(cuda, name)(*arguments) == 0, name


def made(name, *arguments):
    handle = Pointer()
    call(name, ctypes.byref(handle), *arguments)
    return handle


call("cuInit", 0)
CONTEXT = made("cuDevicePrimaryCtxRetain", 0)
call("cuCtxSetCurrent", CONTEXT)
STREAM = made("cuStreamCreate", 1)


def download(address, size):
    """On the consumer's own stream, which waits for no other."""
    data = ctypes.create_string_buffer(size)
    if size:
        call("cuMemcpyDtoHAsync_v2", data, Pointer(address), Size(size), STREAM)
        call("cuStreamSynchronize", STREAM)
    return data.raw


class Array:
    """Int16s on the GPU, as CuPy would show them. Their first content is still on its way."""

    def __init__(self, data):
        self.size, self.source = len(data), ctypes.create_string_buffer(data)
        self.address = made("cuMemAlloc_v2", Size(self.size))
        call("cuMemcpyHtoDAsync_v2", self.address, self.source, Size(self.size), STREAM)
        self.__cuda_array_interface__ = {
            "shape": (self.size // 2,),
            "typestr": "<i2",
            "data": (self.address.value, False),
        }

    def __dlpack_device__(self):
        return 2, 0

    def free(self):
        data = download(self.address.value, self.size)
        call("cuMemFree_v2", self.address)
        return hashlib.sha256(data).hexdigest()


class DLTensor(ctypes.Structure):
    _fields_ = (("data", Pointer), ("device", ctypes.c_int32 * 2))


def address_of(capsule):
    get = ctypes.PYFUNCTYPE(ctypes.POINTER(DLTensor), ctypes.py_object, ctypes.c_char_p)
    tensor = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor").contents
    assert list(tensor.device) == [2, 0] and tensor.data % 16 == 0
    return tensor.data


def load(source, device="cuda:0"):
    loader = _native.Loader(device=device)
    return loader.load([source], choose=lambda offered: [info.name for info in offered], chooses_all=True)


def tensors_of(source):
    return _native.Loader(device="cpu").open([source]).tensors()


def export(source):
    """Hashes each tensor through its capsule, after the loader, the cache and the tensor itself are gone."""
    capsules = [(tensor.info, tensor.__dlpack__(stream=STREAM.value)) for tensor in load(source)]
    # Files may still be sealed in the background, so the folder is moved out of their way first.
    shutil.rmtree(shutil.move(os.environ["MEGA_CACHE_DIR"], os.environ["MEGA_CACHE_DIR"] + ".removed"))
    return {info.name: hashlib.sha256(download(address_of(held), info.size)).hexdigest() for info, held in capsules}


def free_one_by_one(source):
    tensors, held = load(source, "cuda:1"), []
    while tensors:
        held.append(cuda.fake_cuda_device_bytes())
        tensors.pop()
        gc.collect()
    assert made("cuCtxGetCurrent").value == CONTEXT.value
    return held


def load_into(source):
    arrays = {info.name: Array(bytes(info.size)) for info in tensors_of(source)}
    mega_loader.load_into(source, arrays)
    return {name: array.free() for name, array in arrays.items()}


def pread(source):
    """The count and the hash of a read across blocks, and of one in the background that meets the end of the file."""
    arrays = [Array(bytes(5_000_000)), Array(bytes(1000))]
    with mega_loader.open_file(source) as file:
        counts = [file.pread(arrays[0], 3), file.pread_async(arrays[1], file.size - 7).result()]
    return [[count, array.free()] for count, array in zip(counts, arrays, strict=True)]


def interrupt(source):
    """Whether anything is written after Ctrl-C has ended the call."""
    import numpy as np

    signal.signal(signal.SIGINT, signal.default_int_handler)
    arrays = {info.name: np.zeros(info.shape, np.int16) for info in tensors_of(source)}
    try:
        mega_loader.load_into(source, arrays)
    except KeyboardInterrupt:
        for array in arrays.values():
            array[:] = 0
        time.sleep(1.5)
        return any(array.any() for array in arrays.values())


def save(path):
    import numpy as np

    data = np.random.default_rng(0).bytes(9_000_002)
    arrays = {"large": Array(data), "small": Array(data[:6])}
    try:
        mega_loader.save_file({**arrays, "host": np.frombuffer(data[:12], np.float32)}, path)
    except mega_loader.MegaError as error:
        return [array.free() for array in arrays.values()] and error.kind
    return {name: array.free() for name, array in arrays.items()} | {"host": hashlib.sha256(data[:12]).hexdigest()}


def fork(source):
    tensors = load(source)
    if os.fork() == 0:
        tensors.clear()
        try:
            load(source)
        except mega_loader.DeviceError as error:
            os._exit("spawn" not in error.hint)
        os._exit(2)
    return os.wait()[1]


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
