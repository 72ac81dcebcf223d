// Runs a grid one block at a time. A block's threads are fibers, each of which runs alone from one barrier to
// the next, so a thread that is too early or too late for another's data is so by as much as it can be.
//
//   STANDIN_ORDER=rising|falling|shuffled    of threads and blocks. By default, blocks take the three in
//   turn. STANDIN_SKIP=file:line                   ignore that barrier
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <cstdint>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "cuda_runtime.h"

dim3 blockIdx, threadIdx;

namespace convolt::cuda {
float4 shared_memory[99 * 1024 / sizeof(float4)];  // what a block may ask for on any card
}

namespace standin {
namespace {

using convolt::cuda::shared_memory;

constexpr int kDevices = 2, kMostThreads = 1024;
constexpr int kLongestGrid = 100;             // so that small problems need several grids
constexpr std::uintptr_t kFirstStream = 100;  // device d has only stream kFirstStream + d, as mocks.py knows
constexpr int kFinished = -1;

enum Order { kRising, kFalling, kShuffled, kInTurn };

// swapcontext makes a system call at each switch. The compiler's own jumps do not, but need callers
// that assume nothing about registers: hence noipa.
struct Context {
  void* registers[5];
};

[[gnu::noipa]] void jump(Context& to) { __builtin_longjmp(to.registers, 1); }

[[gnu::noipa]] void swap(Context& from, Context& to) {
  if (!__builtin_setjmp(from.registers)) jump(to);
}

struct Fiber {
  Context context;
  int waits_at;  // the line of a barrier, or kFinished
  char stack[64 * 1024];
};

thread_local int current_device = 0;
std::mutex one_grid_at_a_time;
std::vector<Fiber*> fibers;
Context scheduler;
const std::function<void()>* body;
std::string skipped;

void yield(int place) {
  Fiber& fiber = *fibers[threadIdx.x];
  fiber.waits_at = place;
  swap(fiber.context, scheduler);
}

[[gnu::noipa]] void add_fiber() {
  threadIdx = fibers.size();
  fibers.push_back(new Fiber);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = fibers.back()->stack, .ss_size = sizeof(Fiber::stack)};
  makecontext(
      &start,
      [] {
        for (;; (*body)()) yield(kFinished);
      },
      0);
  if (!__builtin_setjmp(scheduler.registers)) setcontext(&start);
}

std::vector<unsigned> in_order(unsigned count, Order order) {
  static std::minstd_rand random;
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (order == kFalling) std::reverse(numbers.begin(), numbers.end());
  if (order == kShuffled) std::shuffle(numbers.begin(), numbers.end(), random);
  return numbers;
}

// False if the threads do not all meet at the same barriers.
bool run_block(const cudaLaunchConfig_t& config, Order order) {
  std::memset(shared_memory, 0xff, config.dynamicSmemBytes);  // NaNs
  const std::vector<unsigned> threads = in_order(config.blockDim.x, order);
  do {
    for (unsigned thread : threads) {
      threadIdx = thread;
      swap(scheduler, fibers[thread]->context);
    }
    for (unsigned thread : threads) {
      if (fibers[thread]->waits_at != fibers[0]->waits_at) return false;
    }
  } while (fibers[0]->waits_at != kFinished);
  return true;
}

std::string setting(const char* name) { return getenv(name) ? getenv(name) : ""; }

cudaError_t check(cudaStream_t stream) {
  return reinterpret_cast<std::uintptr_t>(stream) == kFirstStream + current_device
             ? cudaSuccess
             : cudaErrorInvalidResourceHandle;
}

}  // namespace

void barrier(const char* file, int line) {
  if (skipped.empty() || skipped != file + (":" + std::to_string(line))) yield(line);
}

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  if (!blocks || blocks > kLongestGrid || !threads || threads > kMostThreads ||
      config.dynamicSmemBytes > sizeof(shared_memory)) {
    return cudaErrorInvalidConfiguration;
  }
  if (const cudaError_t error = check(config.stream)) return error;

  const std::lock_guard lock(one_grid_at_a_time);
  const std::string name = setting("STANDIN_ORDER");
  const Order order = name == "rising"     ? kRising
                      : name == "falling"  ? kFalling
                      : name == "shuffled" ? kShuffled
                                           : kInTurn;
  skipped = setting("STANDIN_SKIP");
  body = &thread;
  while (fibers.size() < threads) add_fiber();
  __asan_poison_memory_region(shared_memory, sizeof(shared_memory));
  __asan_unpoison_memory_region(shared_memory, config.dynamicSmemBytes);
  static unsigned turn = 0;
  for (unsigned block : in_order(blocks, order == kInTurn ? kShuffled : order)) {
    blockIdx = block;
    if (run_block(config, order == kInTurn ? Order(turn++ % kInTurn) : order)) continue;
    fibers.clear();  // some are stuck
    return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

}  // namespace standin

const char* cudaGetErrorName(cudaError_t error) {
  constexpr const char* kNames[] = {"cudaSuccess", "cudaErrorInvalidConfiguration",
                                    "cudaErrorInvalidResourceHandle", "cudaErrorLaunchFailure"};
  return kNames[error];
}

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* kTexts[] = {"no error", "a bad grid or block", "not this device's stream",
                                    "threads wait at different barriers"};
  return kTexts[error];
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = standin::kDevices, cudaSuccess; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  return *properties = {"Stand-in", 8, 0}, cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = standin::kLongestGrid, cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) { return *device = standin::current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return standin::current_device = device, cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return standin::check(stream); }

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  std::memset(to, value, bytes);
  return standin::check(stream);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  std::memcpy(to, from, bytes);
  return standin::check(stream);
}
