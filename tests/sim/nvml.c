/* libnvidia-ml.so.1. With OLD_DRIVER it has only the calls of a driver before 510. */
#include "machine.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#pragma GCC visibility push(default)

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED = 9 };
/* A context's last MiB are not counted to its process. */
enum { UNLISTED_OVERHEAD = 8 };

static int cards[MAX_GPUS], card_count;
static char attached[MAX_GPUS], sampled[MAX_GPUS];
/* Calls of nvmlInit that no nvmlShutdown has answered. */
static int opened;

/* As large as the real library's, which nvmlInit clears. */
char gpusimTables[13 * MIB];

static int position(const struct gpu *gpu) { return gpu - machine->gpu; }

static int failure(const struct gpu *gpu) {
    while (machine->hang) pause_us(1000);
    return gpu && !opened ? UNINITIALIZED : machine->error ? machine->error : gpu ? gpu->error : 0;
}

#define CHECK(gpu) \
    if (failure(gpu)) return failure(gpu)

static void *linger(void *unused) {
    for (;;) pause();
    return unused;
}

int nvmlInit_v2(void) {
    if (machine_attach(0)) return DRIVER_NOT_LOADED;
    __atomic_add_fetch(&machine->inits, 1, __ATOMIC_SEQ_CST);
    CHECK(NULL);
    opened++;
    machine_open_nvml(1);
    card_count = visible_cards(cards);
    /* The real library keeps one thread and six descriptors for good, though none of those is a device's. */
    static char has_lingerer;
    pthread_t thread;
    if (!has_lingerer) pthread_create(&thread, NULL, linger, NULL);
    for (int i = 0; i < 6 && !has_lingerer; i++) open("/dev/null", O_RDONLY | O_CLOEXEC);
    has_lingerer = 1;
    driver_delay(9000);
    return SUCCESS;
}

int nvmlShutdown(void) {
    driver_delay(3000);
    if (opened && !--opened) {
        memset(attached, 0, sizeof attached);
        memset(sampled, 0, sizeof sampled);
        machine_open_nvml(0);
    }
    return SUCCESS;
}

int nvmlSystemGetDriverVersion(char *version, unsigned room) {
    snprintf(version, room, "%d.%d.05", machine->driver, machine->release);
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    CHECK(NULL);
    *count = card_count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **gpu) {
    if (index >= (unsigned)card_count) return INVALID_ARGUMENT;
    CHECK(&machine->gpu[cards[index]]);
    if (!attached[index]) driver_delay(6000);
    attached[index] = 1;
    *gpu = &machine->gpu[cards[index]];
    return SUCCESS;
}

int nvmlDeviceGetUUID(struct gpu *gpu, char *uuid, unsigned room) {
    CHECK(gpu);
    snprintf(uuid, room, "%s", gpu->uuid);
    return SUCCESS;
}

int nvmlDeviceGetName(struct gpu *gpu, char *name, unsigned room) {
    CHECK(gpu);
    snprintf(name, room, "%s", gpu->name);
    return *gpu->name ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMinorNumber(struct gpu *gpu, unsigned *minor) {
    CHECK(gpu);
    *minor = gpu->minor;
    return SUCCESS;
}

static int read_memory(struct gpu *gpu, uint64_t *total, uint64_t *free) {
    CHECK(gpu);
    if (gpu->mig) return 4;
    if (gpu->unified) return NOT_SUPPORTED;
    __atomic_add_fetch(&machine->readings, 1, __ATOMIC_RELAXED);
    pause_us(machine->slow_us);
    *total = gpu->total * MIB;
    int unused = gpu_free(position(gpu)) - gpu->cached;
    *free = unused > 0 ? unused * MIB : 0;
    return SUCCESS;
}

struct memory_v1 {
    uint64_t total, free, used;
};

int nvmlDeviceGetMemoryInfo(struct gpu *gpu, struct memory_v1 *memory) {
    int code = read_memory(gpu, &memory->total, &memory->free);
    memory->used = memory->total - memory->free;
    return code;
}

int nvmlDeviceGetUtilizationRates(struct gpu *gpu, unsigned rates[2]) {
    CHECK(gpu);
    if (gpu->load < 0 || gpu->mig || gpu->parent >= 0) return NOT_SUPPORTED;
    if (!sampled[position(gpu)]) driver_delay(2000);
    sampled[position(gpu)] = 1;
    rates[0] = gpu->load;
    rates[1] = 0;
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(struct gpu *gpu, int *major, int *minor) {
    CHECK(gpu);
    *major = gpu->capability ? gpu->capability : 9;
    *minor = 0;
    return SUCCESS;
}

int nvmlDeviceGetComputeMode(struct gpu *gpu, unsigned *mode) {
    CHECK(gpu);
    *mode = gpu->mode;
    return SUCCESS;
}

static int used_by_all(const struct gpu *gpu) {
    int used = 0;
    for (int c = 0; c < machine->clients; c++)
        if (client_pid(c) >= 0) used += machine->client[c].used[position(gpu)];
    return used;
}

/* All versions of an entry begin with the PID and, at offset 8, the bytes. */
static int list(struct gpu *gpu, int role, unsigned *count, char *entries, size_t entry_size) {
    CHECK(gpu);
    if (gpu->unlisted || gpu->mig) return NOT_SUPPORTED;
    unsigned room = *count;
    *count = 0;
    for (int c = 0; c < machine->clients; c++) {
        struct client *client = &machine->client[c];
        int has_role = client->role == role || (client->role == COMPUTE_AND_GRAPHICS && role != MPS_CLIENT);
        int pid = client->context[position(gpu)] && has_role ? client_pid(c) : -1;
        if (pid >= 0 && client->listed_as) pid = client->listed_as;
        if (pid >= 0 && machine->sandbox) pid = 1;
        if (pid <= 0 || (*count)++ >= room) continue;
        int used = machine->sandbox ? used_by_all(gpu) : client->used[position(gpu)];
        uint64_t bytes = (used > UNLISTED_OVERHEAD ? used - UNLISTED_OVERHEAD : 0) * MIB;
        if (gpu->listed_mib) bytes = gpu->listed_mib * MIB;
        char *entry = memset(entries + (*count - 1) * entry_size, 0, entry_size);
        memcpy(entry, &pid, sizeof pid);
        memcpy(entry + 8, &bytes, sizeof bytes);
    }
    if (*count) __atomic_add_fetch(&gpu->sightings, 1, __ATOMIC_RELAXED);
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

#define LIST(name, role, entry_size) \
    int name(struct gpu *gpu, unsigned *count, char *entries) { return list(gpu, role, count, entries, entry_size); }

LIST(nvmlDeviceGetComputeRunningProcesses, COMPUTE, 16)
LIST(nvmlDeviceGetGraphicsRunningProcesses, GRAPHICS, 16)

int nvmlDeviceGetMigMode(struct gpu *gpu, unsigned *current, unsigned *pending) {
    CHECK(gpu);
    *current = *pending = gpu->mig;
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(struct gpu *gpu, unsigned *count) {
    *count = gpu->mig ? 7 : 0;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(struct gpu *gpu, unsigned index, struct gpu **slice) {
    for (*slice = machine->gpu; position(*slice) < machine->gpus; ++*slice)
        if ((*slice)->parent == position(gpu) && index-- == 0) return SUCCESS;
    return NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(struct gpu *gpu, unsigned *id) {
    *id = gpu->instance;
    return gpu->parent < 0 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetP2PStatus(struct gpu *a, struct gpu *b, unsigned capability, unsigned *status) {
    *status = capability == 2 && a->nvlink && a->nvlink == b->nvlink ? 0 : 5;
    return SUCCESS;
}

int nvmlDeviceGetTopologyCommonAncestor(struct gpu *a, struct gpu *b, unsigned *level) {
    *level = a->pcie == b->pcie ? 10 : 50;
    return SUCCESS;
}

#ifndef OLD_DRIVER
LIST(nvmlDeviceGetComputeRunningProcesses_v2, COMPUTE, 24)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v2, GRAPHICS, 24)
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v2, MPS_CLIENT, 24)

#define V3_SIZE (machine->driver == 535 && machine->release <= 86 ? 32 : 24)
LIST(nvmlDeviceGetComputeRunningProcesses_v3, COMPUTE, V3_SIZE)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, GRAPHICS, V3_SIZE)
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, MPS_CLIENT, V3_SIZE)

int nvmlDeviceGetNumaNodeId(struct gpu *gpu, unsigned *node) {
    *node = gpu->node;
    return gpu->node < 0 ? NOT_SUPPORTED : SUCCESS;
}

struct memory_v2 {
    unsigned version;
    uint64_t total, reserved, free, used;
};

int nvmlDeviceGetMemoryInfo_v2(struct gpu *gpu, struct memory_v2 *memory) {
    int code = read_memory(gpu, &memory->total, &memory->free);
    memory->reserved = gpu->reserved * MIB;
    memory->used = memory->total - memory->reserved - memory->free;
    return code;
}

struct field {
    unsigned id, scope;
    int64_t timestamp, latency;
    unsigned type, code;
    uint64_t value;
};

int nvmlDeviceGetFieldValues(struct gpu *gpu, int count, struct field *fields) {
    CHECK(gpu);
    for (struct field *field = fields; field < fields + count; field++)
        *field = (struct field){.id = field->id, .type = 1, .code = field->id == 230 ? SUCCESS : NOT_SUPPORTED, .value = gpu->recovery};
    return SUCCESS;
}
#endif
