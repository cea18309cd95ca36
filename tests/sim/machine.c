#include "machine.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

struct machine *machine;
/* Never closed: that would drop the lock by which the others know that we live. */
static int file = -1;
static pthread_mutex_t threads = PTHREAD_MUTEX_INITIALIZER;

int machine_attach(int create) {
    const char *path = getenv("GPUSIM");
    if (machine) return 0;
    if (!path) return -1;
    file = open(path, O_RDWR | O_CLOEXEC | (create ? O_CREAT | O_TRUNC : 0), 0666);
    if (file < 0 || (create && ftruncate(file, sizeof *machine))) return -1;
    void *map = mmap(NULL, sizeof *machine, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (map == MAP_FAILED) return -1;
    machine = map;
    return 0;
}

static struct flock byte(int type, int offset) {
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
}

void machine_lock(void) {
    struct flock lock = byte(F_WRLCK, 0);
    pthread_mutex_lock(&threads);
    while (fcntl(file, F_SETLKW, &lock)) {}
}

void machine_unlock(void) {
    struct flock lock = byte(F_UNLCK, 0);
    fcntl(file, F_SETLK, &lock);
    pthread_mutex_unlock(&threads);
}

/* Even bytes, so that the kernel does not merge a client's lock with the machine's. */
static int life_byte(int client) { return 2 * client + 2; }

int client_pid(int client) {
    struct flock lock = byte(F_WRLCK, life_byte(client));
    if (!machine->client[client].active || fcntl(file, F_OFD_GETLK, &lock) || lock.l_type == F_UNLCK) return -1;
    return lock.l_pid;
}

struct client *machine_join(void) {
    machine_lock();
    int slot = 0;
    while (slot < machine->clients && client_pid(slot) >= 0) slot++;
    if (slot == MAX_CLIENTS) abort();
    struct client *client = &machine->client[slot];
    memset(client, 0, sizeof *client);
    struct flock lock = byte(F_WRLCK, life_byte(slot));
    fcntl(file, F_SETLK, &lock);
    client->active = 1;
    if (slot == machine->clients) machine->clients++;
    machine_unlock();
    return client;
}

enum { NVML_BYTE = 2 * MAX_CLIENTS + 4 };

void machine_open_nvml(int is_open) {
    struct flock lock = byte(is_open ? F_RDLCK : F_UNLCK, NVML_BYTE);
    fcntl(file, F_SETLK, &lock);
}

int nvml_is_open(void) {
    struct flock lock = byte(F_WRLCK, NVML_BYTE);
    return !fcntl(file, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

static int daemon_byte(const struct daemon *daemon) { return NVML_BYTE + 2 + 2 * (daemon - machine->daemon); }

void daemon_begin(struct daemon *daemon) {
    struct flock lock = byte(F_WRLCK, daemon_byte(daemon));
    fcntl(file, F_SETLK, &lock);
}

int daemon_lives(const struct daemon *daemon) {
    struct flock lock = byte(F_WRLCK, daemon_byte(daemon));
    return daemon->pid && !fcntl(file, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

struct daemon *find_daemon(void) {
    char path[4096];
    const char *folder = getenv("CUDA_MPS_PIPE_DIRECTORY");
    if (!folder || snprintf(path, sizeof path, "%s/control", folder) < 0 || access(path, W_OK)) return NULL;
    for (struct daemon *daemon = machine->daemon; daemon < machine->daemon + MAX_DAEMONS; daemon++)
        if (!strcmp(daemon->folder, folder) && daemon_lives(daemon)) return daemon;
    return NULL;
}

int peer_lives(const struct peer *peer) { return peer->pid && client_pid(peer->slot) == peer->pid; }

int gpu_free(int gpu) {
    int left = machine->gpu[gpu].total - machine->gpu[gpu].reserved - machine->gpu[gpu].ghost;
    for (int c = 0; machine->init_mib && c < machine->clients; c++) {
        if (client_pid(c) < 0) continue;
        left -= machine->init_mib;
        break;
    }
    for (int c = 0; c < machine->clients; c++) {
        int used = 0;
        for (int other = 0; other < machine->gpus; other++)
            if (machine->gpu[other].instance == machine->gpu[gpu].instance) used += machine->client[c].used[other];
        if (used && client_pid(c) >= 0) left -= used;
    }
    return left > 0 ? left : 0;
}

int gpu_contexts(int gpu) {
    int count = 0;
    for (int c = 0; c < machine->clients; c++)
        count += machine->client[c].context[gpu] && machine->client[c].role != GRAPHICS && client_pid(c) >= 0;
    return count;
}

void pause_us(long us) {
    struct timespec span = {us / 1000000, us % 1000000 * 1000};
    while (us > 0 && nanosleep(&span, &span)) {}
}

void driver_delay(long us) {
    if (!machine->instant) pause_us(us);
}

static int may_open(int minor) {
    char path[4096];
    const char *folder = getenv("GPUSIM_DEV");
    if (!machine->cgroup || !folder) return 1;
    snprintf(path, sizeof path, "%s/nvidia%d", folder, minor);
    int device = open(path, O_RDWR | O_CLOEXEC), is_denied = device < 0 && errno == EPERM;
    if (device >= 0) close(device);
    /* No driver is behind the device file, so only a cgroup's refusal counts. */
    return !is_denied;
}

/* GPUSIM_CARDS, a list like 2,3, stands for a container that was given only those. */
int visible_cards(int *cards) {
    const char *only = getenv("GPUSIM_CARDS");
    int count = 0;
    for (int card = 0; card < machine->cards; card++) {
        int listed = !only;
        for (char *next = (char *)only; next && *next; next += *next == ',') {
            char *start = next;
            listed |= strtol(start, &next, 10) == card && next != start;
            if (next == start) break;
        }
        if (listed && may_open(machine->gpu[card].minor)) cards[count++] = card;
    }
    return count;
}
