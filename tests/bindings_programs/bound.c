/* Prints how many cores this thread has before, during and after a call. */
#define _GNU_SOURCE
#include <omp.h>
#include <sched.h>
#include <smm_matrices.h>
#include <stdio.h>

static int cores(void) {
    cpu_set_t own;
    sched_getaffinity(0, sizeof own, &own);
    return CPU_COUNT(&own);
}

static double note_cores(double x, void *count) {
    *(int *)count = cores();
    return x;
}

int main(void) {
    const int size = 1, indptr[] = {0, 1}, column = 0, before = omp_get_proc_bind() ? cores() : 0;
    const double element = 2;
    int during = 0;
    smm_matrix a = {0};
    int status = smm_matrix_from_blocks(&a, 1, &size, 1, &size, indptr, 1, &column, SMM_MATRIX_FLOAT64, 1, &element,
                                        NULL, NULL, NULL, 0);
    status |= smm_matrix_function(a, &a, note_cores, &during, 1e-6);
    printf("status %d; cores before %d, during %d, after %d\n", status, before, during, cores());
}
