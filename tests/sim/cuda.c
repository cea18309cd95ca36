/* libcuda.so.1. With STUB it is the toolkit's stub, which a program must not mistake for the driver. */
#include "machine.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(default)

#ifdef STUB
int cuInit(unsigned flags) { return flags ? 1 : 34; }
#else

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, UNAVAILABLE = 46, NO_DEVICE = 100, INVALID_DEVICE, INVALID_CONTEXT = 201 };
/* In MiB: what a context needs before its process is listed, and in the end. */
enum { CONTEXT_START = 200, CONTEXT = 526 };

static struct client *us;
static int devices[MAX_GPUS], device_count;
static __thread int current = -1;

static void digits_of(const char *text, char *digits) {
    int length = 0;
    for (; *text && *text != ',' && length < 32; text++)
        if (*text != '-') digits[length++] = tolower(*text);
    digits[length] = 0;
}

/* A card in MIG mode stands for its first slice. */
static int usable(int card) {
    for (int gpu = 0; machine->gpu[card].mig && gpu < machine->gpus; gpu++)
        if (machine->gpu[gpu].parent == card) return gpu;
    return card;
}

static int by_uuid(const char *entry, const int *cards, int count) {
    char wanted[33], digits[33];
    int found = -1;
    if (strncmp(entry, "GPU-", 4) && strncmp(entry, "MIG-", 4)) return -1;
    if (!entry[4] || entry[4] == ',') return -1;
    digits_of(entry + 4, wanted);
    for (int gpu = 0; gpu < machine->gpus; gpu++) {
        int card = machine->gpu[gpu].parent < 0 ? gpu : machine->gpu[gpu].parent, is_visible = 0;
        for (int i = 0; i < count; i++) is_visible |= cards[i] == card;
        digits_of(machine->gpu[gpu].uuid + 4, digits);
        if (!is_visible || strncmp(wanted, digits, strlen(wanted))) continue;
        if (found >= 0) return -1;
        found = gpu;
    }
    return found;
}

static int enumerate(void) {
    int all[MAX_GPUS], cards[MAX_GPUS], count = 0, visible = visible_cards(all);
    const char *order = getenv("CUDA_DEVICE_ORDER"), *mask = getenv("CUDA_VISIBLE_DEVICES");
    int by_speed = !order || strcmp(order, "PCI_BUS_ID");
    for (int i = 0; i < visible; i++) {
        if (machine->gpu[all[i]].error) continue;
        int at = count++;
        for (; by_speed && at && machine->gpu[cards[at - 1]].speed < machine->gpu[all[i]].speed; at--) cards[at] = cards[at - 1];
        cards[at] = all[i];
    }
    for (int i = 0; !mask && i < count; i++) devices[device_count++] = usable(cards[i]);
    for (const char *entry = mask; entry; entry = strchr(entry, ',') ? strchr(entry, ',') + 1 : NULL) {
        char *end;
        unsigned index = strtoul(entry, &end, 10);
        int names_uuids = !strncmp(mask, "GPU-", 4) || !strncmp(mask, "MIG-", 4);
        int gpu = names_uuids ? by_uuid(entry, cards, count) : end != entry && index < (unsigned)count ? cards[index] : -1;
        if (gpu < 0) break;
        for (int i = 0; i < device_count; i++)
            if (devices[i] == usable(gpu)) return device_count = 0, INVALID_DEVICE;
        devices[device_count++] = usable(gpu);
    }
    /* A process that could see a MIG slice sees that one alone. */
    for (int i = 0; i < device_count; i++)
        if (machine->gpu[devices[i]].parent >= 0) devices[0] = devices[i], device_count = 1;
    return device_count ? SUCCESS : NO_DEVICE;
}

int cuInit(unsigned flags) {
    if (flags || machine_attach(0)) return NO_DEVICE;
    if (machine->cuda_error || us) return machine->cuda_error;
    int is_warm = 0;
    for (int c = 0; c < machine->clients && !is_warm; c++) is_warm = client_pid(c) >= 0;
    driver_delay(is_warm ? 11000 : 120000);
    us = machine_join();
    return enumerate();
}

/* Not CUDA's: lets `gpusim job` pose as other kinds of process. */
void gpusimPose(int role, int listed_as) {
    us->role = role;
    us->listed_as = listed_as;
}

int cuGetErrorName(int code, const char **name) {
    *name = code == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : code == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
    return *name ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGetCount(int *count) {
    *count = device_count;
    return SUCCESS;
}

#define CHECK(device) \
    if (device < 0 || device >= device_count) return INVALID_DEVICE

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    CHECK(device);
    *value = attribute == 102;
    return SUCCESS;
}

int cuDeviceGetUuid_v2(unsigned char *bytes, int device) {
    CHECK(device);
    char digits[33];
    digits_of(machine->gpu[devices[device]].uuid + 4, digits);
    for (int i = 0; i < 16; i++) bytes[i] = strtoul((char[]){digits[2 * i], digits[2 * i + 1], 0}, NULL, 16);
    return SUCCESS;
}

static int take(int gpu, int mib, int counts_as_oom) {
    machine_lock();
    int fits = mib <= gpu_free(gpu);
    us->used[gpu] += fits ? mib : 0;
    machine->gpu[gpu].ooms += !fits && counts_as_oom;
    machine_unlock();
    return fits ? SUCCESS : OUT_OF_MEMORY;
}

static void give(int gpu, int mib) {
    driver_delay(mib * 7 / 10);
    __atomic_sub_fetch(&us->used[gpu], mib, __ATOMIC_SEQ_CST);
}

int cuDevicePrimaryCtxRetain(uintptr_t *context, int device) {
    CHECK(device);
    int gpu = devices[device];
    struct gpu *card = &machine->gpu[gpu];
    *context = device + 1;
    if (us->context[gpu]) return SUCCESS;
    driver_delay(30000);
    if (take(gpu, CONTEXT_START, 1)) return OUT_OF_MEMORY;
    machine_lock();
    int others = gpu_contexts(gpu), is_refused = card->mode == 2 || (card->mode == 3 && others && !machine->mps);
    us->context[gpu] = !is_refused;
    card->contexts += !is_refused;
    if (!is_refused && others >= card->most_contexts) card->most_contexts = others + 1;
    machine_unlock();
    if (!is_refused) driver_delay(machine->context_ms * 1000L);
    int code = is_refused ? UNAVAILABLE : take(gpu, CONTEXT - CONTEXT_START, 1);
    if (code) us->context[gpu] = 0, give(gpu, CONTEXT_START);
    return code;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    CHECK(device);
    if (!us->context[devices[device]]) return INVALID_CONTEXT;
    driver_delay(100000);
    give(devices[device], CONTEXT);
    us->context[devices[device]] = 0;
    return SUCCESS;
}

int cuCtxSetCurrent(uintptr_t context) {
    current = context ? devices[context - 1] : -1;
    return SUCCESS;
}

#define CHECK_CONTEXT() \
    if (current < 0 || !us->context[current]) return INVALID_CONTEXT

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    CHECK_CONTEXT();
    *free = gpu_free(current) * MIB;
    *total = (machine->gpu[current].total - machine->gpu[current].reserved) * MIB;
    return SUCCESS;
}

/* A handle or pointer is a serial number, the GPU's number and the size. */
static int allocate(uint64_t *handle, int gpu, size_t bytes, int counts_as_oom) {
    static _Atomic uint64_t serial;
    int mib = (bytes + MIB - 1) / MIB;
    *handle = ++serial << 40 | (uint64_t)gpu << 32 | mib;
    return take(gpu, mib, counts_as_oom);
}

int cuMemAlloc_v2(uint64_t *pointer, size_t bytes) {
    CHECK_CONTEXT();
    return allocate(pointer, current, bytes, 1);
}

/* The properties begin with the type, the handle types, and the location's type and id. */
int cuMemCreate(uint64_t *handle, size_t bytes, const int *properties, uint64_t flags) {
    if (!bytes || bytes % (2 * MIB) || flags || properties[0] != 1 || properties[2] != 1) return INVALID_VALUE;
    CHECK(properties[3]);
    machine->held_back += machine->hold_back;
    while (machine->hold_back) pause_us(1000);
    int gpu = devices[properties[3]], code = allocate(handle, gpu, bytes, 0);
    if (us->used[gpu] > machine->gpu[gpu].most_held) machine->gpu[gpu].most_held = us->used[gpu];
    return code;
}

int cuMemRelease(uint64_t handle) {
    static __thread uint64_t last;
    int gpu = handle >> 32 & 0xff;
    machine->gpu[gpu].backward_frees += handle < last;
    last = handle;
    give(gpu, (uint32_t)handle);
    return SUCCESS;
}

int cuMemFree_v2(uint64_t pointer) { return cuMemRelease(pointer); }

int cuModuleLoadData(const char **module, const char *ptx) {
    CHECK_CONTEXT();
    *module = ptx;
    return SUCCESS;
}

int cuModuleGetFunction(const char **function, const char *module, const char *name) {
    *function = strstr(module, name);
    return *function ? SUCCESS : 500;
}

int cuLaunchKernel(const char *function) {
    CHECK_CONTEXT();
    machine->gpu[current].kernels += function != NULL;
    return SUCCESS;
}
#endif
