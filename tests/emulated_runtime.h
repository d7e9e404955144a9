// What a library's host code sees in place of the CUDA or HIP runtime. API(Name) is cudaName or
// hipName. The work goes to the hooks, which libraries.py connects to the emulator.

#include <cstddef>
#include <cstring>

struct Hooks {
  int (*launch)(const char* name, unsigned blocks, unsigned threads, size_t shared_bytes,
                void** arguments, void* stream);
  void (*allow_shared)(const char* name, int bytes);
  void* (*allocate)(size_t bytes);
  void (*release)(void* memory);
  void (*synchronize)(void* stream);
  int (*make_coarse)(const void* memory, size_t bytes);
  int multiprocessors;
};
extern "C" {
Hooks hooks;
}

#define __device__

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x) : x(x) {}
};

enum API(Error_t) : int { API(Success), cudaErrorMemoryAllocation = 2, hipErrorOutOfMemory = 2 };
enum { API(FuncAttributeMaxDynamicSharedMemorySize), API(MemcpyHostToDevice) };
enum { cudaDevAttrMultiProcessorCount, hipDeviceAttributeMultiprocessorCount };
enum Advice { hipMemAdviseSetCoarseGrain };
using API(Stream_t) = struct Queue*;
using Result = API(Error_t);

inline const char* API(GetErrorString)(Result) { return "the runtime's own words"; }
inline Result API(GetDevice)(int* device) { return *device = 0, Result(); }
template <class Symbol>
Result API(GetSymbolAddress)(void** address, Symbol& symbol) {
  return *address = &symbol, Result();
}
inline Result API(DeviceGetAttribute)(int* value, int, int) {
  return *value = hooks.multiprocessors, Result();
}
inline Result API(OccupancyMaxActiveBlocksPerMultiprocessor)(int* blocks, const void*, int, size_t) {
  return *blocks = 1, Result();
}
inline Result API(FuncSetAttribute)(const void* name, int, int bytes) {
  return hooks.allow_shared(static_cast<const char*>(name), bytes), Result();
}
inline Result API(LaunchKernel)(const void* name, dim3 blocks, dim3 threads, void** arguments,
                                size_t shared_bytes, Queue* stream) {
  return Result(hooks.launch(static_cast<const char*>(name), blocks.x, threads.x, shared_bytes,
                             arguments, stream));
}
inline Result API(MallocManaged)(void** memory, size_t bytes) {
  return (*memory = hooks.allocate(bytes)) ? Result() : cudaErrorMemoryAllocation;
}
inline Result API(MemAdvise)(const void* memory, size_t bytes, Advice, int) {
  return Result(hooks.make_coarse(memory, bytes));
}
inline Result API(Free)(void* memory) { return hooks.release(memory), Result(); }
inline Result API(MallocAsync)(void** memory, size_t bytes, Queue*) {
  return API(MallocManaged)(memory, bytes);
}
inline Result API(FreeAsync)(void* memory, Queue*) { return API(Free)(memory); }
inline Result API(MemcpyAsync)(void* to, const void* from, size_t bytes, int, Queue*) {
  return memcpy(to, from, bytes), Result();
}
inline Result API(StreamSynchronize)(Queue* stream) { return hooks.synchronize(stream), Result(); }
