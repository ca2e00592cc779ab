"""Checks PyTorch's GPU tensors, in a child process that has CUDA, real or fake.

    pytorch_on_gpu.py SOURCE FOLDER BACKEND...

All checks share the process, because importing PyTorch is slow. The fake runs none of PyTorch's kernels, so tensors are
only allocated and copied there.
"""

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from unittest import mock

import mega_loader
import pytest
import safetensors.torch
import torch

SOURCE, FOLDER, *BACKENDS = sys.argv[1:]
GPU = "cuda:0"
IS_FAKE = "FAKE_ROOT" in os.environ
FIXTURES = Path(__file__).parent.parent / "fixtures/mega"
EXPECTED = {}
for path in Path(FOLDER).glob("*.safetensors"):
    EXPECTED |= safetensors.torch.load_file(path)
SIZE = sum(tensor.nbytes for tensor in EXPECTED.values())


def described(tensors):
    def describe(tensor):
        return tensor.dtype, tensor.shape, tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()

    return {name: describe(tensor) for name, tensor in tensors.items()}


def assert_right(tensors, expected=EXPECTED):
    assert all(tensor.device == torch.device(GPU) for tensor in tensors.values())
    assert described(tensors) == described(expected)


def opened(read, **keywords):
    with mega_loader.mega_open(SOURCE, **keywords) as model:
        return {name: read(model, name) for name in EXPECTED}


ENTRY_POINTS = [
    lambda **keywords: mega_loader.load_state_dict(SOURCE, **keywords),
    lambda **keywords: dict(mega_loader.iter_tensors(SOURCE, **keywords)),
    lambda **keywords: {name: mega_loader.load_tensor(SOURCE, name, **keywords) for name in EXPECTED},
    lambda **keywords: opened(lambda model, name: model.get_tensor(name), **keywords),
    lambda **keywords: opened(lambda model, name: model.get_slice(name)[:], **keywords),
]


def check_every_entry_point_allocates_through_pytorch():
    ways = [(read, "auto") for read in ENTRY_POINTS] + [(ENTRY_POINTS[0], backend) for backend in BACKENDS]
    for read, backend in ways:
        tensors = read(device=GPU, backend=backend)
        assert_right(tensors)
        # Managed memory is mega's own.
        assert (torch.cuda.memory_allocated() >= SIZE) == (backend != "unified")
        del tensors
        assert torch.cuda.memory_allocated() == 0


def check_every_dtype_and_odd_shape_and_compressed_tensor():
    for path in [FIXTURES / "all-dtypes", FIXTURES / "edge-shapes", FIXTURES / "zstd"]:
        assert_right(mega_loader.load_state_dict(path, device=GPU, borrow=True), mega_loader.load_state_dict(path))


def survives_a_load(stream):
    """Whether copies that are still queued on `stream` get the bytes of sources that have been freed meanwhile."""
    marker = torch.full((SIZE // len(EXPECTED),), 7, dtype=torch.uint8)
    sources = [marker.to(GPU) for _ in EXPECTED]
    copies = [torch.empty_like(source) for source in sources]
    freed = {source.data_ptr() for source in sources}
    with torch.cuda.stream(stream):
        if not IS_FAKE:
            torch.cuda._sleep(1_000_000_000)
        while sources:
            copies[len(sources) - 1].copy_(sources.pop())
    tensors = mega_loader.load_state_dict(SOURCE, device=GPU)
    assert freed & {tensor.data_ptr() for tensor in tensors.values()}, "the allocator has reused nothing"
    stream.synchronize()
    assert_right(tensors)
    return all(torch.equal(copy.cpu(), marker) for copy in copies)


def check_reused_memory_is_not_written_while_earlier_work_reads_it():
    assert survives_a_load(torch.cuda.current_stream()) and survives_a_load(torch.cuda.Stream())
    if IS_FAKE:
        with mock.patch.dict(os.environ, FAKE_FAULTS="skip_context_waits"):
            assert not survives_a_load(torch.cuda.current_stream())


def check_a_tensor_that_was_read_ahead_is_safe_on_the_stream_that_takes_it():
    tensors, side = mega_loader.iter_tensors(SOURCE, device=GPU), torch.cuda.Stream()
    next(tensors)
    with torch.cuda.stream(side):
        name, tensor = next(tensors)
        address, copy = tensor.data_ptr(), torch.empty_like(tensor)
        if not IS_FAKE:
            torch.cuda._sleep(1_000_000_000)
        copy.copy_(tensor)
        del tensor
        # The iterator keeps a tensor until the next is taken.
        next(tensors)
    others = [torch.empty_like(copy) for _ in range(2 * len(EXPECTED))]
    assert address not in [other.data_ptr() for other in others]
    side.synchronize()
    assert_right({name: copy}, {name: EXPECTED[name]})


def check_freeing_waits_for_nothing():
    if IS_FAKE:
        waits = ctypes.CDLL("libcuda.so.1").fake_cuda_context_waits
        tensors, before = mega_loader.load_state_dict(SOURCE, device=GPU), waits()
        tensors.clear()
        assert waits() == before


def check_loading_into_tensors_and_saving_them():
    for backend in BACKENDS:
        with torch.cuda.stream(torch.cuda.Stream()):
            tensors = {name: torch.zeros_like(tensor).to(GPU) for name, tensor in EXPECTED.items()}
            mega_loader.load_into(SOURCE, tensors, backend=backend)
            clones = {name: tensor.clone() for name, tensor in tensors.items()}
            mega_loader.save_file(clones, "saved.safetensors", backend=backend)
        assert described(safetensors.torch.load_file("saved.safetensors")) == described(EXPECTED)


def check_pushing_tensors():
    with torch.cuda.stream(torch.cuda.Stream()):
        mega_loader.push({name: tensor.to(GPU) for name, tensor in EXPECTED.items()}, "pushed")
    assert described(safetensors.torch.load_file("pushed/model.safetensors")) == described(EXPECTED)


def check_casts():
    if not IS_FAKE:
        cast = mega_loader.load_state_dict(SOURCE, device=GPU, dtype=torch.int64)
        assert_right(cast, {name: tensor.to(torch.int64) for name, tensor in EXPECTED.items()})


@contextlib.contextmanager
def room_for(size):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def check_a_failed_allocation_is_reported_and_holds_nothing():
    with room_for(SIZE * 0.8), pytest.raises(mega_loader.DeviceError, match="out of memory") as failure:
        mega_loader.load_state_dict(SOURCE, device=GPU)
    assert failure.value.hint and torch.cuda.memory_allocated() == 0
    with mock.patch.object(torch, "empty", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        mega_loader.load_state_dict(SOURCE, device=GPU)
    on_meta = torch.empty(1, device="meta")
    with mock.patch.object(torch, "empty", return_value=on_meta), pytest.raises(mega_loader.DeviceError):
        mega_loader.load_state_dict(SOURCE, device=GPU)


def check_a_tensor_can_be_shared_with_another_process():
    """This is the call that `torch.multiprocessing` makes. It is last, since PyTorch then keeps the memory."""
    mega_loader.load_tensor(SOURCE, next(iter(EXPECTED)), device=GPU).untyped_storage()._share_cuda_()


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
