/* `probe floor` is a bare NVML start and one reading. `probe start` prints the time at which it
 * started. `probe gate` does too, then waits for a byte, prints the time again and exits. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static void stamp(const char *word) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    dprintf(1, "%s %ld.%09ld\n", word, (long)now.tv_sec, now.tv_nsec);
}

static int floor_of_a_launch(void) {
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY), *device;
    unsigned long long memory[3];
    unsigned count, load[2];
    if (!nvml) return 1;
    int (*init)(void) = dlsym(nvml, "nvmlInit_v2"), (*get_count)(unsigned *) = dlsym(nvml, "nvmlDeviceGetCount_v2");
    int (*get_handle)(unsigned, void **) = dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2");
    int (*get_memory)(void *, void *) = dlsym(nvml, "nvmlDeviceGetMemoryInfo");
    int (*get_load)(void *, void *) = dlsym(nvml, "nvmlDeviceGetUtilizationRates");
    if (init() || get_count(&count)) return 1;
    for (unsigned index = 0; index < count; index++)
        if (get_handle(index, &device) || get_memory(device, memory) || get_load(device, load)) return 1;
    return 0;
}

int main(int argc, char **argv) {
    char byte;
    if (argc != 2) return 2;
    if (!strcmp(argv[1], "floor")) return floor_of_a_launch();
    stamp("started");
    if (!strcmp(argv[1], "gate") && read(0, &byte, 1) >= 0) stamp("ending");
    _exit(0);
}
