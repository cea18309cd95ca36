/* Says which GPUs its rank has, once every rank has started. It ends when the file that it is given exists. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank;
    alarm(120); /* A failed test leaves nothing behind. */
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    printf("rank %d has %s.\n", rank, getenv("CUDA_VISIBLE_DEVICES"));
    fflush(stdout);
    while (argc > 1 && access(argv[1], F_OK)) usleep(10000);
    return MPI_Finalize();
}
