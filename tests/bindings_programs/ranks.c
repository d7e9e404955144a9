/* Two ranks each bring the block of the row that the other is to hold. Each prints its statuses. */
#include <mpi.h>
#include <smm_matrices.h>
#include <stdio.h>

static const int sizes[] = {1, 1}, owners[] = {1, 0};
static int rank;

static int build(smm_matrix *a, int column, int comm) {
    const int indptr[] = {0, !rank, 1};
    const double element = 3 + rank;
    const int status = smm_matrix_from_blocks(a, 2, sizes, 2, sizes, indptr, 1, &column, SMM_MATRIX_FLOAT64, 1,
                                              &element, NULL, &comm, owners, 0);
    if (status) dprintf(1, "%d %s\n", status, smm_matrix_message());
    return status;
}

int main(void) {
    smm_matrix a = {0};
    build(&a, 0, 0);

    MPI_Comm reversed;
    MPI_Errhandler handler;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    MPI_Comm_rank(reversed, &rank);
    const int comm = MPI_Comm_c2f(reversed);
    build(&a, rank, MPI_Comm_c2f(MPI_COMM_NULL));
    build(&a, rank, MPI_Comm_c2f(MPI_COMM_SELF));
    build(&a, 2 * rank, comm);
    build(rank ? &a : NULL, rank, comm);

    int status = build(&a, rank, comm), blocks, ranks, found[2], rows[2], columns[2];
    double trace;
    status |= smm_matrix_multiply(a, a, &a, 1, 0, 'N', 'N', 0, 0);
    smm_matrix plain = {0};
    status |= smm_matrix_from_blocks(&plain, 2, sizes, 2, sizes, (int[3]){0}, 0, NULL, SMM_MATRIX_FLOAT64, 0, NULL,
                                     NULL, NULL, NULL, 0);
    if (smm_matrix_add(a, plain, &a, 1, 1)) dprintf(1, "%s\n", smm_matrix_message());
    status |= smm_matrix_trace(a, &trace, NULL);
    status |= smm_matrix_info(a, NULL, NULL, NULL, &blocks, NULL, NULL, &ranks);
    status |= smm_matrix_sizes(a, 2, rows, 2, columns, found);
    status |= smm_matrix_free(&a);
    MPI_Comm_get_errhandler(reversed, &handler);
    dprintf(1, "%d trace %g, %d ranks, owners %d %d, %d block, %s handler\n", status, trace, ranks, found[0],
            found[1], blocks, handler == MPI_ERRORS_ARE_FATAL ? "same" : "another");
    MPI_Comm_free(&reversed);
    return MPI_Finalize();
}
