/* mpi_reduce VALUES STEPS, under mpirun: prints the slowest rank's median time for an all-reduce in
 * place, in ms. Filling the values, the division and the check are not timed. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    WARM_UP_STEPS = 2
};

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    int rank, world;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world);
    size_t count = argc == 3 ? strtoul(argv[1], NULL, 10) : 0;
    size_t steps = argc == 3 ? strtoul(argv[2], NULL, 10) : 0;
    float *values = calloc(count + 1, sizeof *values);
    double *times = calloc(WARM_UP_STEPS + steps, sizeof *times), slowest;
    if (!values || !times || count == 0 || steps == 0)
        exit(MPI_Abort(MPI_COMM_WORLD, 2));
    for (size_t step = 0; step < WARM_UP_STEPS + steps; step++) {
        for (size_t i = 0; i < count; i++)
            values[i] = (float)(rank + 1);
        MPI_Barrier(MPI_COMM_WORLD);
        double began = MPI_Wtime();
        MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        times[step] = 1000 * (MPI_Wtime() - began);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    for (size_t i = 0; i < count; i++)
        if (2 * values[i] != (float)(world * (world + 1)))
            exit(MPI_Abort(MPI_COMM_WORLD, 1));
    qsort(times + WARM_UP_STEPS, steps, sizeof *times, compare_times);
    MPI_Reduce(&times[WARM_UP_STEPS + steps / 2], &slowest, 1, MPI_DOUBLE, MPI_MAX, 0,
               MPI_COMM_WORLD);
    if (rank == 0)
        printf("%f\n", slowest);
    free(values);
    free(times);
    return MPI_Finalize();
}
