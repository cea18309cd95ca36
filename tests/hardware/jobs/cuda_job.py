"""A CUDA job that starts in milliseconds. Each argument is a step; sizes are MiB."""

import ctypes
import os
import sys
import time

cuda = ctypes.CDLL("libcuda.so.1")
allocations = []


def check(code):
    if code:
        sys.exit("out of memory" if code == 2 else f"CUDA error {code}")


def enter():
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    check(cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context))
    check(cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)))
    return free.value >> 20


def allocate(mib):
    allocations.append(ctypes.c_ulonglong())
    check(cuda.cuMemAlloc_v2(ctypes.byref(allocations[-1]), ctypes.c_size_t(mib << 20)))


def uuids():
    count, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0) == 0:
        cuda.cuDeviceGetCount(ctypes.byref(count))
    return [uuid.raw.hex() for device in range(count.value) if cuda.cuDeviceGetUuid_v2(uuid, device) == 0]


for argument in sys.argv[1:]:
    step, _, value = argument.partition("=")
    if step == "take":
        enter()
        allocate(int(value))
    elif step == "leave":
        free = enter()
        allocate(free - int(value))
        print("found", free, flush=True)
    elif step == "most":
        sizes, pointer = range(enter(), 0, -2), ctypes.byref(ctypes.c_ulonglong())
        print("got", next(mib for mib in sizes if not cuda.cuMemAlloc_v2(pointer, ctypes.c_size_t(mib << 20))))
    elif step == "free":
        check(cuda.cuMemFree_v2(allocations.pop()))
    elif step == "devices":
        print("sees", *sorted(uuids()), flush=True)
    elif step == "say":
        print(value, time.monotonic(), flush=True)
    elif step == "wait":
        sys.stdin.readline()
    elif step == "become":
        os.setresuid(*[int(value)] * 3)
    else:
        sys.exit(f"no such step: {argument}")
