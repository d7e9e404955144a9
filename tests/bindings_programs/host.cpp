// Makes 100,000 calls, failing ones among them, and prints what they have done to the process.
#include <dlfcn.h>
#include <malloc.h>
#include <smm_matrices.h>

#include <clocale>
#include <csignal>
#include <cstdio>

static int calls, wrong;

static void expect(int status, int expected = SMM_MATRIX_OK) {
    calls++;
    wrong += status != expected;
}

static void cycle(int number) {
    const int size = 2, indptr[] = {1, 2}, column = 1, flags = SMM_MATRIX_ONE_BASED | SMM_MATRIX_COLUMN_MAJOR;
    int found_indptr[2], found_column;
    double data[] = {1, 2, 3, 4}, trace = 0;
    smm_matrix a = {0}, c = {0};
    expect(smm_matrix_from_blocks(&a, 1, &size, 1, &size, indptr, 1, &column, SMM_MATRIX_FLOAT64, 4, data, nullptr,
                                  nullptr, nullptr, flags));
    expect(smm_matrix_multiply(a, a, &c, {0, 0}, 0, 'N', 'X', 0, 0), SMM_MATRIX_BAD_ARGUMENT);
    expect(smm_matrix_multiply(a, a, &c, 1, 0, 'N', 'N', 0, 0));
    expect(smm_matrix_to_blocks(c, 1, found_indptr, 1, &found_column, SMM_MATRIX_FLOAT64, 4, data, flags));
    expect(smm_matrix_add(a, c, &c, number, 1));
    expect(smm_matrix_trace(c, &trace, nullptr));
    wrong += data[1] != 10 || trace != 5 * number + 29;
    for (int i = 0; i < 23; i++) {  // These cost a tenth as much.
        smm_matrix copy = {0};
        expect(smm_matrix_copy(c, &copy));
        expect(smm_matrix_info(copy, nullptr, nullptr, nullptr, &found_column, nullptr, nullptr, nullptr));
        smm_matrix stale = copy;
        expect(smm_matrix_free(&copy));
        expect(smm_matrix_free(&stale), SMM_MATRIX_BAD_HANDLE);
    }
    expect(smm_matrix_free(&a));
    expect(smm_matrix_free(&c));
}

// Python has small objects in an allocator of its own, and none of them is below 16 bytes.
static long bytes_in_use() {
    const auto ensure = (int (*)())dlsym(RTLD_DEFAULT, "PyGILState_Ensure");
    const auto release = (void (*)(int))dlsym(RTLD_DEFAULT, "PyGILState_Release");
    const auto run = (int (*)(const char *))dlsym(RTLD_DEFAULT, "PyRun_SimpleString");
    static long objects;
    char program[200];
    std::snprintf(program, sizeof program,
                  "import ctypes, gc, sys; sys._clear_type_cache(); gc.collect()\n"
                  "ctypes.c_long.from_address(%p).value = sys.getallocatedblocks()", (void *)&objects);
    const int lock = ensure();
    wrong += run(program) != 0;
    release(lock);
    const struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd + 16 * objects;
}

int main() {
    struct sigaction before[NSIG] = {}, after[NSIG] = {};
    std::signal(SIGTERM, [](int) {});
    std::signal(SIGINT, SIG_DFL);
    for (int i = 1; i < NSIG; i++) sigaction(i, nullptr, &before[i]);

    for (int i = 0; i < 50; i++) cycle(i);
    const long first = bytes_in_use();
    calls = 0;
    for (int i = 0; i < 1000; i++) cycle(i);
    std::printf("bytes more: %ld\n", bytes_in_use() - first);

    int changed = 0;
    for (int i = 1; i < NSIG; i++) {
        sigaction(i, nullptr, &after[i]);
        changed += after[i].sa_handler != before[i].sa_handler;
    }
    std::printf("calls: %d\nwrong results: %d\n", calls, wrong);
    std::printf("changed handlers: %d\nlocale: %s\n", changed, std::setlocale(LC_ALL, nullptr));
}
