/* A stack of row-major float64 cubes through LIBXSMM, for libxsmm_benchmark.py.
 *
 * LIBXSMM is column-major, and C^T += B^T A^T, so its left operand is b. */
#include <libxsmm.h>
#include <stddef.h>
#include <stdint.h>

struct Entry { int32_t a, b, c; };

/* The ways to call LIBXSMM, in the order of METHODS in the script. */
enum Method { PLAIN, KERNEL_PREFETCH, KERNEL_PREFETCH_AHEAD, CALLER_PREFETCH, BATCH_REDUCE };

enum { CACHE_LINE = 64, LONGEST_BATCH = 64 };

static void prefetch(const double *block, ptrdiff_t elements)
{
    for (size_t byte = 0; byte < elements * sizeof(double); byte += CACHE_LINE)
        __builtin_prefetch((const char *)block + byte);
    __builtin_prefetch(block + elements - 1);
}

static int by_entries(enum Method method, int size, const double *a, const double *b, double *c,
                      const struct Entry *stack, int count)
{
    const ptrdiff_t block = size * size;
    const int strategy = method == KERNEL_PREFETCH         ? LIBXSMM_GEMM_PREFETCH_AL2BL2_VIA_C
                         : method == KERNEL_PREFETCH_AHEAD ? LIBXSMM_GEMM_PREFETCH_AL2BL2_VIA_C_AHEAD
                                                           : LIBXSMM_GEMM_PREFETCH_NONE;
    const libxsmm_dmmfunction kernel =
        libxsmm_dmmdispatch(size, size, size, NULL, NULL, NULL, NULL, NULL, NULL, &strategy);

    for (int i = 0; kernel && i < count; i++) {
        const struct Entry now = stack[i], next = stack[i + 1 < count ? i + 1 : i];

        if (method == CALLER_PREFETCH) {
            prefetch(a + next.a * block, block);
            prefetch(b + next.b * block, block);
        }
        kernel(b + now.b * block, a + now.a * block, c + now.c * block,
               b + next.b * block, a + next.a * block, c + next.c * block);
    }
    return kernel != NULL;
}

static int by_runs(int size, const double *a, const double *b, double *c,
                   const struct Entry *stack, int count)
{
    const ptrdiff_t block = size * size;
    const libxsmm_dmmfunction_reducebatch_addr kernel = libxsmm_dmmdispatch_reducebatch_addr(
        size, size, size, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
    const double *left[LONGEST_BATCH], *right[LONGEST_BATCH];
    unsigned long long length = 0;

    for (int i = 0; kernel && i < count; i++) {
        left[length] = b + stack[i].b * block;
        right[length++] = a + stack[i].a * block;
        if (length == LONGEST_BATCH || i + 1 == count || stack[i + 1].c != stack[i].c) {
            kernel(left, right, c + stack[i].c * block, &length);
            length = 0;
        }
    }
    return kernel != NULL;
}

/* Add the stack's products to c. Return false if LIBXSMM has no such kernel. */
int multiply_stack(enum Method method, int size, const double *a, const double *b, double *c,
                   const struct Entry *stack, int count)
{
    return method == BATCH_REDUCE ? by_runs(size, a, b, c, stack, count)
                                  : by_entries(method, size, a, b, c, stack, count);
}

/* Return LIBXSMM's release, and the instruction set that it generates code for. */
const char *release(void) { return LIBXSMM_VERSION; }
const char *instruction_set(void) { return libxsmm_get_target_arch(); }
