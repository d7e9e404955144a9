// Runs a launch: one thread block at a time, each thread as a fiber. device.h and ordering.h
// precede this text.
//
// A warp runs as far as it can, to the next barrier or mbarrier, before another starts. Its lanes take turns
// from one shuffle or mma to the next. Python holds its lock during every call, so the state here
// can be global.

#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <vector>

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// As `_Launch` in backend.py has it.
struct Launch {
  const Kernel* kernel;
  const char* const* arguments;
  const Size* argument_bytes;
  int argument_count, blocks, threads, shared_bytes, warp;
  unsigned seed;
};

namespace {

constexpr int MOST_THREADS = 1024, WIDEST_WARP = 64, WORD = 4, NOBODY = -1, SEVERAL = -2;
constexpr Size STACK_BYTES = 128 << 10, MOST_SHARED_BYTES = 256 << 10;

enum class Stop { exit, barrier, exchange, mbarrier };

struct Copy {
  char* to;
  const void* from;  // null for zeros
  int bytes;
  unsigned group;
};

// A warp's bulk adds, which happen only when they are awaited.
struct Adds {
  void* to;
  const char* from;
  int count, real_bytes;
};

struct Thread {
  jmp_buf start, paused;
  bool has_fiber, has_begun;
  Stop stop;
  const void* site;  // the call at which it has stopped
  std::vector<Copy> copies;
  unsigned committed_groups;
  Adds adds;
};

// Who has used a word of shared memory since the last barrier.
struct Word {
  int reader = NOBODY, writer = NOBODY, adder = NOBODY;
  bool awaits_copy = false;
};

// A bulk copy spoils its destination when it starts, and lands only when its phase is awaited. Each
// warp runs ahead as far as it may, so memory that is reused or read too early gives a wrong result.
struct MbarrierState {
  int count, arrived;
  long missing_bytes;
  unsigned phases;
  std::vector<Copy> copies;
  Clock gathering, released;  // by the phase under way, and by those before
};

// What a lane gives to the others of its warp.
struct Offer {
  double a0, a1, b;
  int x;
};

Launch launch;
std::map<uintptr_t, uintptr_t> arrays;  // from each start to its end
std::set<uintptr_t> evicted_first;      // what the last launch loaded with that hint
Thread threads[MOST_THREADS];
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
alignas(16) char shared[MOST_SHARED_BYTES];
std::vector<Word> words;
std::map<const Mbarrier*, MbarrierState> mbarriers;
Ordering ordering;  // in place of `Word::reader` and `writer`, once there are mbarriers
long arrivals;
Offer offered[WIDEST_WARP], received[WIDEST_WARP];
jmp_buf scheduler, failure;
char message[256];

[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...) {
  const int used = sprintf(message, "block %u, thread %u: ", blockIdx.x, threadIdx.x);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, sizeof message - used, format, values);
  va_end(values);
  _longjmp(failure, 1);
}

// ---- Memory ----

Size offset_in(const void* region, const void* pointer) {
  return uintptr_t(pointer) - uintptr_t(region);
}

bool is_in_an_array(uintptr_t address, Size bytes) {
  auto next = arrays.upper_bound(address);
  return next != arrays.begin() && address + bytes <= (--next)->second;
}

bool is_kernel_constant(const void* pointer) {
  Dl_info found, kernel;
  return dladdr(pointer, &found) && dladdr(launch.kernel, &kernel) &&
         found.dli_fbase == kernel.dli_fbase;
}

// Besides a thread, a word may name several lanes of one warp, or a warp whose lanes have met since.
int lanes_of(int warp) { return -4 - 2 * warp; }
int past_of(int warp) { return -5 - 2 * warp; }
bool is_in(int warp, int who) { return who >= 0 ? who / launch.warp == warp : who == lanes_of(warp); }

void check_shared(Size offset, Size bytes, bool writes) {
  const int me = threadIdx.x, warp = me / launch.warp;
  const char* const verb = writes ? "write" : "read";
  if (offset >= Size(launch.shared_bytes) || offset + bytes > Size(launch.shared_bytes))
    fail("a %s at byte %zd is outside shared memory", verb, offset);
  for (Size at = offset; at < offset + bytes; at += WORD) {
    Word& word = words[at / WORD];
    const auto is_other = [&](int who) { return who != NOBODY && who != me && who != past_of(warp); };
    if (word.awaits_copy) fail("a %s at shared byte %zu, whose copy was not awaited", verb, at);
    if (mbarriers.empty() ? is_other(word.writer) || is_other(word.adder) || (writes && is_other(word.reader))
                          : !ordering.admit(me, at / WORD, writes))
      fail("a %s at shared byte %zu is in a race with another thread", verb, at);
    if (writes)
      word.writer = me;
    else
      word.reader = !is_other(word.reader) ? me : is_in(warp, word.reader) ? lanes_of(warp) : SEVERAL;
  }
}

void mark_copy(const Copy& copy, bool awaited) {
  for (int at = 0; at < copy.bytes; at += WORD)
    words[offset_in(shared, copy.to + at) / WORD].awaits_copy = awaited;
}

// ---- Fibers. They switch by long jumps, since swapcontext makes a system call. ----

__attribute__((noinline)) void pause(Stop stop, const void* site) {
  Thread& thread = threads[threadIdx.x];
  thread.stop = stop;
  thread.site = site;
  if (!_setjmp(thread.paused)) _longjmp(scheduler, 1);
}

// This frame never ends, so a later block, or a launch after a fault, can jump back to `start`.
void fiber_main() {
  _setjmp(threads[threadIdx.x].start);
  launch.kernel->call();
  pause(Stop::exit, nullptr);
}

__attribute__((noinline)) void resume(int index) {
  Thread& thread = threads[threadIdx.x = index];
  if (_setjmp(scheduler)) return;
  if (thread.has_begun) _longjmp(thread.paused, 1);
  thread.has_begun = true;
  if (thread.has_fiber) _longjmp(thread.start, 1);
  thread.has_fiber = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[index], 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

void check_together(int first, int end, const char* fault) {
  for (int index = first; index < end; ++index)
    if (threads[index].site != threads[first].site) {
      threadIdx.x = index;
      fail("%s: it does not stop where thread %d does", fault, first);
    }
}

void run_warp(int first) {
  const int end = std::min(first + launch.warp, launch.threads);
  do {
    std::copy_n(offered, launch.warp, received);
    for (int index = first; index < end; ++index) resume(index);
    check_together(first, end, "the warp diverges");
  } while (threads[first].stop == Stop::exchange);
}

// Waits for the warp's other lanes, whose offers are then in `received`. Returns the lane.
int exchange(Offer offer, const void* site) {
  const int lane = threadIdx.x % launch.warp;
  offered[lane] = offer;
  pause(Stop::exchange, site);
  return lane;
}

std::vector<int> block_order, warp_order;
std::mt19937 generator;

void arrange(std::vector<int>& order, int count) {
  order.resize(count);
  std::iota(order.begin(), order.end(), 0);
  if (launch.seed) std::shuffle(order.begin(), order.end(), generator);
}

void run_block() {
  memset(shared, 0xff, launch.shared_bytes);
  words.assign((launch.shared_bytes + WORD - 1) / WORD, Word{});
  for (int index = 0; index < launch.threads; ++index) {
    threads[index].has_begun = false;
    threads[index].copies.clear();
    threads[index].adds = {};
  }
  mbarriers.clear();
  do {
    arrange(warp_order, (launch.threads + launch.warp - 1) / launch.warp);
    while (!warp_order.empty()) {
      const long arrivals_before = arrivals;
      std::vector<int>::iterator waiting = warp_order.begin();
      for (int warp : warp_order) {
        run_warp(warp * launch.warp);
        if (threads[warp * launch.warp].stop == Stop::mbarrier) *waiting++ = warp;
      }
      if (waiting == warp_order.end() && arrivals == arrivals_before) fail("deadlock at an mbarrier");
      warp_order.erase(waiting, warp_order.end());
    }
    check_together(0, launch.threads, "deadlock at a barrier");
    for (Word& word : words) word.reader = word.writer = word.adder = NOBODY;
    if (!mbarriers.empty()) ordering.restart(launch.threads, words.size());
  } while (threads[0].stop == Stop::barrier);
}

void multiply_row(int lane, double Offer::*a, double& c0, double& c1) {
  const int row = lane / 4, column = lane % 4 * 2;
  for (int k = 0; k < 4; ++k) {
    c0 += received[4 * row + k].*a * received[4 * column + k].b;
    c1 += received[4 * row + k].*a * received[4 * (column + 1) + k].b;
  }
}

// Returns element (i, j) of one of the products of an mfma. AMD's Matrix Instruction Calculator
// puts A[i][k] in lane 16 k + 4 block + i, and B[k][j] in lane 16 k + 4 block + j.
double mfma_element(int block, int i, int j) {
  if (launch.warp != 64) fail("an mfma needs a wavefront of 64 lanes");
  double sum = 0;
  for (int k = 0; k < 4; ++k)
    sum += received[16 * k + 4 * block + i].a0 * received[16 * k + 4 * block + j].b;
  return sum;
}

}  // namespace

void check_access(const void* pointer, Size bytes, Size alignment, bool writes) {
  if (offset_in(stacks[threadIdx.x], pointer) < STACK_BYTES) return;
  const char* const verb = writes ? "write" : "read";
  if (uintptr_t(pointer) % alignment) fail("a %s of %zu bytes is misaligned", verb, bytes);
  if (offset_in(shared, pointer) < sizeof shared)
    check_shared(offset_in(shared, pointer), bytes, writes);
  else if (!is_in_an_array(uintptr_t(pointer), bytes) && !is_kernel_constant(pointer))
    fail("a %s of %zu bytes at %p is outside every array", verb, bytes, pointer);
}

// In shared memory, atomic adds race with plain accesses, but not with each other.
void check_atomic(const void* pointer, Size bytes) {
  const Size offset = offset_in(shared, pointer);
  if (offset >= Size(launch.shared_bytes) || !mbarriers.empty()) return check_access(pointer, bytes, bytes, true);
  Word* const first = &words[offset / WORD];
  const int me = threadIdx.x, adder = first->adder == NOBODY || first->adder == me ? me : SEVERAL;
  const Size count = std::min(bytes / WORD, words.size() - offset / WORD);
  std::for_each_n(first, count, [](Word& word) { word.adder = NOBODY; });
  check_access(pointer, bytes, bytes, true);
  std::for_each_n(first, count, [&](Word& word) { word.writer = NOBODY, word.adder = adder; });
}

// A card may write at any time from the start to the wait, so both count as writes.
void start_copy(char* to, const void* from, int bytes, bool exists) {
  if ((uintptr_t(to) | uintptr_t(from)) % bytes) fail("a copy of %d bytes is misaligned", bytes);
  if (exists) check_access(from, bytes, bytes, false);
  check_shared(offset_in(shared, to), bytes, true);
  memset(to, 0xff, bytes);
  Thread& thread = threads[threadIdx.x];
  thread.copies.push_back({to, exists ? from : nullptr, bytes, thread.committed_groups});
  mark_copy(thread.copies.back(), true);
}

void finish_copies(unsigned pending) {
  Thread& thread = threads[threadIdx.x];
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && thread.committed_groups - copy->group > pending; ++copy) {
    mark_copy(*copy, false);
    check_shared(offset_in(shared, copy->to), copy->bytes, true);
    copy->from ? memcpy(copy->to, copy->from, copy->bytes) : memset(copy->to, 0, copy->bytes);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void start_adds(void* to, const void* from, int count, int real_bytes) {
  if (exchange({}, __builtin_return_address(0))) return;
  const int bytes = count * real_bytes;
  if ((uintptr_t(to) - uintptr_t(from)) % 16) fail("bulk adds have unequal alignments");
  if (offset_in(shared, from) + bytes > Size(launch.shared_bytes)) fail("adds leave shared memory");
  check_access(to, bytes, real_bytes, true);
  char* const source = shared + offset_in(shared, from);
  threads[threadIdx.x].adds = {to, source, count, real_bytes};
  mark_copy({source, nullptr, bytes}, true);
}

void mbarrier_init(Mbarrier& mbarrier, int count) {
  check_access(&mbarrier, sizeof mbarrier, sizeof mbarrier, true);
  if (mbarriers.empty()) ordering = {}, ordering.restart(launch.threads, words.size());
  mbarriers[&mbarrier] = {count};
}

void note_evict_first(const void* from) { evicted_first.insert(reinterpret_cast<uintptr_t>(from)); }

void read_argument(int index, int count, void* to, Size bytes) {
  if (count != launch.argument_count || bytes != launch.argument_bytes[index])
    fail("the signature does not match the kernel's %d arguments", count);
  memcpy(to, launch.arguments[index], bytes);
}

// ---- For Python ----

extern "C" void emulator_add_array(uintptr_t start, Size bytes) { arrays[start] = start + bytes; }
extern "C" void emulator_remove_array(uintptr_t start) { arrays.erase(start); }
extern "C" int emulator_holds(uintptr_t start, Size bytes) { return is_in_an_array(start, bytes); }
extern "C" int emulator_evicted_first(uintptr_t address) { return evicted_first.count(address); }

// Returns the first fault, or null.
extern "C" const char* emulator_run(const Launch* wanted) {
  launch = *wanted;
  if (_setjmp(failure)) return message;
  if (launch.threads > launch.kernel->most_threads) return "more threads than the launch bounds";
  gridDim.x = launch.blocks;
  blockDim.x = launch.threads;
  generator.seed(launch.seed);
  evicted_first.clear();
  arrange(block_order, launch.blocks);
  for (int block : block_order) {
    blockIdx.x = block;
    run_block();
  }
  return nullptr;
}

}  // namespace emulator

// ---- The primitives ----

using namespace emulator;

int shuffle(int x, int from_lane) {
  exchange({0, 0, 0, x}, __builtin_return_address(0));
  return received[from_lane & (launch.warp - 1)].x;
}

Lanes lanes_where(bool x) {
  exchange({0, 0, 0, x}, __builtin_return_address(0));
  Lanes lanes = 0;
  for (int lane = 0; lane < launch.warp; ++lane) lanes |= Lanes(received[lane].x) << lane;
  return lanes;
}

void mbarrier_wait(Mbarrier& mbarrier, unsigned phase) {
  MbarrierState& state = mbarriers.at(&mbarrier);
  const auto has_ended = [&] { return state.phases > phase; };
  // The lanes decide together, since one of them may arrive at it as soon as it goes on.
  while (lanes_where(!has_ended())) pause(Stop::mbarrier, __builtin_return_address(0));
  if (state.phases > phase + 1) fail("an mbarrier has gone past phase %u, which is awaited", phase);
  ordering.acquire(threadIdx.x, state.released);
  const auto later = std::find_if(state.copies.begin(), state.copies.end(),
                                  [&](const Copy& copy) { return copy.group > phase; });
  for (auto copy = state.copies.begin(); copy != later; ++copy) {
    mark_copy(*copy, false);
    memcpy(copy->to, copy->from, copy->bytes);
  }
  state.copies.erase(state.copies.begin(), later);
}

void mbarrier_arrive_and_expect(Mbarrier& mbarrier, int bytes) {
  MbarrierState& state = mbarriers.at(&mbarrier);
  ++arrivals, state.missing_bytes += bytes;
  ordering.release(threadIdx.x, state.gathering);
  if (++state.arrived < state.count) return;
  if (state.missing_bytes) fail("an mbarrier's copies are %ld bytes short", state.missing_bytes);
  state.arrived = 0, ++state.phases, state.released = state.gathering;
}

void tma_load(void* to, const void* from, int bytes, Mbarrier& mbarrier) {
  if (!bytes || (uintptr_t(to) | bytes) % 16) fail("a bulk copy of %d bytes is misaligned", bytes);
  check_access(from, bytes, 16, false);
  check_shared(offset_in(shared, to), bytes, true);
  memset(to, 0xff, bytes);
  MbarrierState& state = mbarriers.at(&mbarrier);
  state.missing_bytes -= bytes;
  state.copies.push_back({static_cast<char*>(to), from, bytes, state.phases});
  mark_copy(state.copies.back(), true);
}

template <class Real>
void add_all(const Adds& adds) {
  for (int i = 0; i < adds.count; ++i)
    static_cast<Real*>(adds.to)[i] += reinterpret_cast<const Real*>(adds.from)[i];
}

void wait_adds() {
  Adds& adds = threads[threadIdx.x].adds;
  adds.real_bytes == sizeof(float) ? add_all<float>(adds) : add_all<double>(adds);
  for (int at = 0; at < adds.count * adds.real_bytes; at += WORD)
    words[offset_in(shared, adds.from + at) / WORD] = {};
  adds = {};
  exchange({}, __builtin_return_address(0));
}

void* shared_memory() { return shared; }

void sync_block() { pause(Stop::barrier, __builtin_return_address(0)); }

void sync_team() {
  const int end = threadIdx.x + 1;  // A warp's last lane arrives last.
  if (!mbarriers.empty() && end % launch.warp == 0) ordering.synchronize(end - launch.warp, end);
  if (const int warp = threadIdx.x / launch.warp; mbarriers.empty() && end % launch.warp == 0)
    for (Word& word : words) {
      if (is_in(warp, word.writer)) word.writer = past_of(warp);
      if (is_in(warp, word.reader)) word.reader = past_of(warp);
    }
  exchange({}, __builtin_return_address(0));
}

void commit_copies() { ++threads[threadIdx.x].committed_groups; }

bool is_last_to_arrive(unsigned* ticket, int members, int lane) {
  int before = 0;
  if (lane == 0) {
    check_access(ticket, sizeof *ticket, sizeof *ticket, true);
    if (*ticket >= unsigned(members)) fail("a ticket for %d warps stands at %u", members, *ticket);
    before = *ticket;
    *ticket = (before + 1) % members;
  }
  exchange({0, 0, 0, before}, __builtin_return_address(0));
  return received[0].x == members - 1;
}

void mma_8x8x4(double& c0, double& c1, double a, double b) {
  multiply_row(exchange({a, 0, b, 0}, __builtin_return_address(0)), &Offer::a0, c0, c1);
}

void mma_16x8x4(double& c0, double& c1, double& c2, double& c3, double a0, double a1, double b) {
  const int lane = exchange({a0, a1, b, 0}, __builtin_return_address(0));
  multiply_row(lane, &Offer::a0, c0, c1);
  multiply_row(lane, &Offer::a1, c2, c3);
}

// C[i][j] is in lane 16 (i % 4) + j, in register pair i / 4.
void mfma_16x16x4(double& c0, double& c1, double& c2, double& c3, double a, double b) {
  const int lane = exchange({a, 0, b, 0}, __builtin_return_address(0));
  double* const pairs[] = {&c0, &c1, &c2, &c3};
  for (int i = lane / 16; i < 16; i += 4) *pairs[i / 4] += mfma_element(0, i, lane % 16);
}

// C[i][j] is in lane 16 i + 4 block + j.
void mfma_4x4x4(double& c, double a, double b) {
  const int lane = exchange({a, 0, b, 0}, __builtin_return_address(0));
  c += mfma_element(lane / 4 % 4, lane / 16, lane % 4);
}

// ---- GCC's kernel address sanitizer calls these before each load and store of a kernel ----

#define CHECK(NAME, WRITES)                                                              \
  void __asan_##NAME##1_noabort(void* at) { check_access(at, 1, 1, WRITES); }            \
  void __asan_##NAME##2_noabort(void* at) { check_access(at, 2, 2, WRITES); }            \
  void __asan_##NAME##4_noabort(void* at) { check_access(at, 4, 4, WRITES); }            \
  void __asan_##NAME##8_noabort(void* at) { check_access(at, 8, 8, WRITES); }            \
  void __asan_##NAME##16_noabort(void* at) { check_access(at, 16, 16, WRITES); }         \
  void __asan_##NAME##N_noabort(void* at, long bytes) { check_access(at, bytes, 1, WRITES); }

extern "C" {
CHECK(load, false)
CHECK(store, true)
void __asan_handle_no_return() {}
}
