// Finds races in shared memory between warps that meet at mbarriers, by vector clocks.

#include <algorithm>
#include <vector>

namespace emulator {

// For each thread, the latest of its moments that is known to be over.
using Clock = std::vector<int>;

inline void merge(Clock& into, const Clock& other) {
  into.resize(other.size());
  for (Size i = 0; i < other.size(); ++i) into[i] = std::max(into[i], other[i]);
}

class Ordering {
 public:
  // Forgets all accesses, as a barrier allows.
  void restart(int threads, Size words) {
    clocks.resize(threads, Clock(threads));
    for (int thread = 0; thread < threads; ++thread) ++clocks[thread][thread];
    histories.assign(words, {});
  }

  void release(int thread, Clock& to) { merge(to, clocks[thread]), ++clocks[thread][thread]; }
  void acquire(int thread, const Clock& from) { merge(clocks[thread], from); }

  void synchronize(int first, int end) {
    Clock all;
    for (int thread = first; thread < end; ++thread) release(thread, all);
    for (int thread = first; thread < end; ++thread) acquire(thread, all);
  }

  // Records an access, and returns whether it comes after all that it conflicts with.
  bool admit(int thread, Size word, bool writes) {
    History& history = histories[word];
    const Access now = {thread, clocks[thread][thread]};
    const auto is_over = [&](Access access) { return access.moment <= clocks[thread][access.thread]; };
    if (!is_over(history.write)) return false;
    if (!writes) return history.reads.push_back(now), true;
    if (!std::all_of(history.reads.begin(), history.reads.end(), is_over)) return false;
    history.write = now, history.reads.clear();
    return true;
  }

 private:
  struct Access {
    int thread, moment;
  };
  struct History {
    Access write;
    std::vector<Access> reads;  // since then
  };

  std::vector<Clock> clocks;
  std::vector<History> histories;
};

}  // namespace emulator
