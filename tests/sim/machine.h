/* The simulated machine: one memory-mapped file, named by GPUSIM, that every process shares. */
#pragma once
#define _GNU_SOURCE
#include <stdint.h>

#define MAX_GPUS 24
#define MAX_CLIENTS 2048
#define MAX_DAEMONS 16
#define MAX_PEERS 60
#define MIB (1024ULL * 1024)

enum role { COMPUTE, GRAPHICS, MPS_CLIENT, COMPUTE_AND_GRAPHICS };

/* A card or a MIG slice. Cards come first, in PCI order. Sizes are MiB. */
struct gpu {
    char uuid[48], name[96];
    int total, reserved;
    int ghost;     /* in use by no process */
    int load;      /* -1: not supported */
    int error;     /* what NVML returns for it: 4 no permission, 15 lost, 16 reset required, 999 unknown */
    int recovery;  /* its recovery action: 1 is a reset */
    int mode;      /* compute mode: 2 prohibited, 3 exclusive process */
    int mig;       /* in MIG mode */
    int parent;    /* a slice's card, else -1 */
    int instance;  /* a slice's GPU instance, as the number in the machine of its first slice */
    int minor;     /* the N of its /dev/nvidiaN */
    int node;      /* the NUMA node that its memory is, else -1 */
    int cached;    /* files that Linux keeps there: NVML shows them as used, and an allocation drops them */
    int unlisted;  /* no process lists */
    int listed_mib; /* shown for each process instead of its use, which is never less than a context here */
    int unified;   /* no memory figures */
    int speed;     /* CUDA's default order is fastest first */
    int nvlink;    /* cards with the same number above 0 are linked */
    int pcie;      /* cards with the same number share a switch */
    int capability; /* the major compute capability; 0 is 9 */
    /* Counters. */
    int contexts, most_contexts, ooms, kernels;
    int sightings;      /* process lists that were not empty */
    int backward_frees; /* of an allocation older than the one freed before it */
    int least_free;     /* lowered by each allocation, once it has been set */
    int most_held;      /* the most that a process has had after a cuMemCreate, which only keepers call */
};

/* A process that has started CUDA. It is alive while it has its lock on the file. */
struct client {
    int active, role;
    int listed_as; /* a PID to show instead of its own */
    int used[MAX_GPUS];
    char context[MAX_GPUS];
    /* What another process has asked of its checkpoint thread, how many such requests it has had and served. */
    int step, timeout_ms, result, state;
    uint32_t asked, served;
};

/* A client of an MPS server. */
struct peer {
    int slot, pid; /* it is there while that client of the machine has this PID */
    int in_kernel; /* to end like this is a fault for the others */
    int faults;    /* it has caused one, which the server has yet to see */
    int error;     /* what its calls return from now on */
};

/* What `nvidia-cuda-mps-control -d` has started. */
struct daemon {
    char folder[108];
    int pid, server, wants_server, quits;
    int is_faulty; /* until all that a fault has hit have gone */
    int cards[MAX_GPUS], card_count;
    struct peer peer[MAX_PEERS];
};

struct machine {
    int gpus, cards, clients;
    int driver;     /* major version */
    int release;    /* the number after it */
    int sandbox;    /* gVisor: every process is listed as PID 1, with the memory of them all */
    int error;      /* what nvmlInit and every later call return */
    int hang;       /* NVML calls block while this is set */
    int slow_us;    /* added to each reading of memory */
    int cuda_error; /* what cuInit returns */
    int cuda_hang;  /* cuInit blocks while this is set */
    int hold_back;  /* cuMemCreate blocks while this is set */
    int instant;    /* leave out the driver's delays */
    int context_ms; /* from a context's listing to its first allocation */
    int context_mib; /* what a context takes before it is listed, of its 526 */
    int init_mib;   /* taken once on every GPU while any process has started CUDA */
    int mps;        /* exclusive-process cards take several clients */
    int mps_cards;  /* a bit for each card that the daemon in CUDA_MPS_PIPE_DIRECTORY serves; 0 is all */
    int mps_busy;   /* that daemon's server is another user's, so cuInit blocks while this is set */
    int mps_hang;   /* daemons do not answer while this is set */
    int cgroup;     /* show only the cards whose device files in GPUSIM_DEV can be opened */
    int strange_layout; /* allocations reach the kernel in a form that the driver's version does not have */
    int strange_class;  /* or in the usual form, as objects of a class that no driver has yet */
    int hold_step;  /* 1 to 4: the lock, checkpoint, restore or unlock of a pause blocks while this is set */
    int fail_step;  /* the same fails once, and leaves its process as it was */
    int fail_restores; /* so does every restore, while this is set */
    int lists_paused; /* a paused process stays in the list, with no memory */
    int copies;          /* a checkpoint takes 256 MiB of the host for its copy */
    /* Counters. */
    int held_steps, pauses, restores, ruined, refused_restores, faulted_in_mib;
    int inits, readings, held_back, mps_clients, mps_faults, mps_terminations;
    struct daemon daemon[MAX_DAEMONS];
    struct gpu gpu[MAX_GPUS];
    struct client client[MAX_CLIENTS];
};

extern struct machine *machine;

/* 0 on success. */
int machine_attach(int create);
void machine_lock(void);
void machine_unlock(void);
/* Registers this process. */
struct client *machine_join(void);
/* -1 if dead, 0 if hidden in another PID namespace, else its PID as numbered here. */
int client_pid(int client);
/* NVML has every GPU attached from its start until it is shut down, or its process ends. */
void machine_open_nvml(int is_open);
int nvml_is_open(void);
/* A daemon lives while it has its lock. */
void daemon_begin(struct daemon *daemon);
int daemon_lives(const struct daemon *daemon);
/* The living one in CUDA_MPS_PIPE_DIRECTORY, or NULL. */
struct daemon *find_daemon(void);
int peer_lives(const struct peer *peer);
int gpu_free(int gpu);
int gpu_contexts(int gpu);
void pause_us(long us);
/* A delay that the real driver has. */
void driver_delay(long us);
/* Fills in the cards that this process may see, and returns how many. */
int visible_cards(int *cards);
