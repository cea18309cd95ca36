"""Takes about 6 GiB in the way that argv[1] names, prints CUDA's answer, and then shows that it can carry on."""

import ctypes
import sys
from ctypes import byref, c_size_t, c_ulonglong, c_void_p

cuda = ctypes.CDLL("libcuda.so.1")
BYTES = 6 << 30
# Each of the card's threads gets this much, and an H100 has 270,336.
STACK = 22000
DEEP_KERNEL = f"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry deep(.param .u64 offset)
{{
    .local .b8 frame[{STACK}];
    .reg .pred %is_odd;
    .reg .u64 %at, %offset;
    ld.param.u64 %offset, [offset];
    mov.u64 %at, frame;
    add.u64 %at, %at, %offset;
    st.local.u8 [%at], 1;
    ld.local.u8 %offset, [frame];
    setp.eq.u64 %is_odd, %offset, 7;
    @%is_odd trap;
    ret;
}}
"""


def plain():
    return cuda.cuMemAlloc_v2(byref(pointer), c_size_t(BYTES))


def pool():
    return next(
        filter(None, (cuda.cuMemAllocAsync(byref(pointer), c_size_t(BYTES // 96), stream) for _ in range(96))), 0
    )


def kernel_stack():
    module, kernel = c_void_p(), c_void_p()
    assert cuda.cuModuleLoadData(byref(module), DEEP_KERNEL.encode()) == 0
    assert cuda.cuModuleGetFunction(byref(kernel), module, b"deep") == 0
    return cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, (c_void_p * 1)(ctypes.addressof(pointer)), None)


def stack_limit():
    return cuda.cuCtxSetLimit(0, c_size_t(STACK))


def array():
    four_floats = 0x20 | 4 << 32
    return cuda.cuArrayCreate_v2(byref(c_void_p()), (c_ulonglong * 3)(20000, 20000, four_floats))


def graph():
    captured, runnable = c_void_p(), c_void_p()
    assert cuda.cuStreamBeginCapture_v2(stream, 0) == 0
    code = cuda.cuMemAllocAsync(byref(pointer), c_size_t(BYTES), stream)
    code = code or cuda.cuMemsetD8Async(pointer, 0, c_size_t(BYTES), stream)
    ended = cuda.cuStreamEndCapture(stream, byref(captured))
    code = code or ended or cuda.cuGraphInstantiateWithFlags(byref(runnable), captured, c_ulonglong(0))
    return code or cuda.cuGraphLaunch(runnable, stream)


def free_mib():
    free, total = c_size_t(), c_size_t()
    assert cuda.cuMemGetInfo_v2(byref(free), byref(total)) == 0
    return free.value >> 20


context, stream, pointer = c_void_p(), c_void_p(), c_ulonglong()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(byref(context), 0) or cuda.cuCtxSetCurrent(context))
assert cuda.cuStreamCreate(byref(stream), 0) == 0
before = free_mib()
ways = {way.__name__: way for way in (plain, pool, kernel_stack, stack_limit, array, graph)}
print("answer", ways[sys.argv[1]]() or cuda.cuCtxSynchronize(), flush=True)
print("took", before - free_mib(), flush=True)
assert not (cuda.cuMemAlloc_v2(byref(pointer), c_size_t(1024)) or cuda.cuMemsetD8_v2(pointer, 1, c_size_t(1024)))
assert cuda.cuCtxSynchronize() == 0
