// What a rendered kernel sees in place of CUDA and of the dialect's primitives. It includes
// nothing, since the standard headers take longer to compile than a kernel.

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

using SharedAddress = char*;

namespace emulator {

using Size = __SIZE_TYPE__;

struct Kernel {
  void (*call)();
  int most_threads;
};

void check_access(const void* pointer, Size bytes, Size alignment, bool writes);
void check_atomic(const void* pointer, Size bytes);
void start_copy(char* to, const void* from, int bytes, bool exists);
void finish_copies(unsigned pending);
void note_evict_first(const void* from);
void read_argument(int index, int count, void* to, Size bytes);

template <class Argument>
Argument argument(int index, int count) {
  Argument value;
  read_argument(index, count, &value, sizeof value);
  return value;
}

template <int... INDICES, class... Arguments>
void call(void (*kernel)(Arguments...)) {
  constexpr int COUNT = sizeof...(Arguments);
  if constexpr (sizeof...(INDICES) < COUNT)
    call<INDICES..., sizeof...(INDICES)>(kernel);
  else
    kernel(argument<Arguments>(INDICES, COUNT)...);
}

constexpr int most_threads(int threads = 1024, int /* blocks */ = 0) { return threads; }

}  // namespace emulator

using Lanes = unsigned long long;
Lanes lanes_where(bool x);
inline int lowest_lane(Lanes lanes) { return __builtin_ffsll(lanes) - 1; }
inline int lanes_in(Lanes lanes) { return __builtin_popcountll(lanes); }

int shuffle(int x, int from_lane);
void* shared_memory();
void sync_block();
bool is_last_to_arrive(unsigned* ticket, int members, int lane);
void commit_copies();
void mma_8x8x4(double& c0, double& c1, double a, double b);
void mma_16x8x4(double& c0, double& c1, double& c2, double& c3, double a0, double a1, double b);
void mfma_16x16x4(double& c0, double& c1, double& c2, double& c3, double a, double b);
void mfma_4x4x4(double& c, double a, double b);

template <class Element>
Element* settled(Element* pointer) {
  return pointer;
}

void sync_team();
inline void set_bits(unsigned* word, unsigned bits) { *word |= bits; }
template <class Word>
__attribute__((no_sanitize_address)) Word fetch_add(Word* word, Word x) {
  emulator::check_atomic(word, sizeof x);
  return (*word += x) - x;
}
inline int count_bits(unsigned x) {
  int count = 0;
  for (; x; x &= x - 1) ++count;
  return count;
}
inline double square_root(double x) { return __builtin_sqrt(x); }

inline void atomic_add_if(bool wanted, double* to, double x) {
  if (wanted) *to += x;
}
inline void atomic_add_if(bool wanted, float* to, float x) {
  if (wanted) *to += x;
}

inline void raise_to(unsigned long long* word, unsigned long long x) {
  if (*word < x) *word = x;
}

struct Hint {
  bool evicts_first = false;
};
inline Hint cache_hint(int index) { return {index < 0}; }

template <class Real>
void load_if(bool wanted, const void* from, Real& x, Hint hint = {}) {
  if (!wanted) return;
  if (hint.evicts_first) emulator::note_evict_first(from);
  x = *static_cast<const Real*>(from);
}

template <class Real>
void load_if(bool wanted, const void* from, Real& x, Real& y, Hint hint = {}) {
  if (!wanted) return;
  if (hint.evicts_first) emulator::note_evict_first(from);
  emulator::check_access(from, 2 * sizeof(Real), 2 * sizeof(Real), false);
  x = static_cast<const Real*>(from)[0];
  y = static_cast<const Real*>(from)[1];
}

inline SharedAddress shared_address(void* pointer) { return static_cast<char*>(pointer); }

template <int BYTES>
void copy_async(SharedAddress to, const void* from, bool exists, Hint hint = {}) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  if (exists && hint.evicts_first) emulator::note_evict_first(from);
  emulator::start_copy(to, from, BYTES, exists);
}

template <int PENDING>
void wait_copies() {
  emulator::finish_copies(PENDING);
}

using Mbarrier = unsigned long long;

namespace emulator {
void mbarrier_init(Mbarrier& mbarrier, int count);
}  // namespace emulator

void mbarrier_wait(Mbarrier& mbarrier, unsigned phase);
void mbarrier_arrive_and_expect(Mbarrier& mbarrier, int bytes);
inline void fence_for_tma() {}
void tma_load(void* to, const void* from, int bytes, Mbarrier& mbarrier);

inline SharedAddress kept_in_register(char* pointer, int /* lane */) { return pointer; }
inline const void* pointer_to(SharedAddress address) { return address; }
inline int take_number(unsigned* next, int count) {
  const int number = *next;
  return *next = number + 1 >= count ? 0 : number + 1, number;
}
inline void mbarrier_arrive(Mbarrier& mbarrier) { mbarrier_arrive_and_expect(mbarrier, 0); }

template <int COUNT>
void mbarrier_init(Mbarrier& mbarrier) {
  emulator::mbarrier_init(mbarrier, COUNT);
}

inline void mma_16x8x8(double& c0, double& c1, double& c2, double& c3, double a0, double a1,
                       double a2, double a3, double b0, double b1) {
  mma_16x8x4(c0, c1, c2, c3, a0, a1, b0);
  mma_16x8x4(c0, c1, c2, c3, a2, a3, b1);
}

namespace emulator {
void start_adds(void* to, const void* from, int count, int real_bytes);
}  // namespace emulator

void wait_adds();

template <class Real>
void start_adds(Real* to, const Real* from, int count, int /* lane */) {
  emulator::start_adds(to, from, count, sizeof(Real));
}
