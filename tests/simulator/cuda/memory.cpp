// Memory, copies and fills. The device's memory is address space that cannot be touched.
//
// No kernel computes, so values are not simulated. A copy of up to 4 KB can be read back once,
// which is enough for the sizes that torch passes between ranks. All else reads as zeros.
//
// Guesses: all rates and delays. Each process has the whole of a device's memory to itself.
#include <sys/mman.h>

#include "simulator.h"

namespace sim {
namespace {

constexpr size_t KEPT_BYTES = 4096;
constexpr size_t STAGED_BYTES = 1 << 20;
constexpr int ALLOCATION_US = 150;
constexpr Ns TRANSFER_LATENCY = 1500;
constexpr double PINNED_BYTES_PER_NS = 24;
constexpr double PAGEABLE_BYTES_PER_NS = 8;

struct Block {
  size_t bytes;
  int device;
};
using Blocks = std::map<const char*, Block>;

auto& device_blocks = *new Blocks;
auto& pinned_blocks = *new Blocks;
auto& used_bytes = *new std::map<int, size_t>;
auto& values = *new std::map<const void*, std::string>;

const Block* block_at(const Blocks& blocks, const void* pointer) {
  Lock lock;
  auto* address = static_cast<const char*>(pointer);
  auto next = blocks.upper_bound(address);
  if (next == blocks.begin()) return nullptr;
  auto& [start, block] = *std::prev(next);
  return address < start + block.bytes ? &block : nullptr;
}

// A byte more, so that a block of none has an address too.
cudaError_t map_block(Blocks& blocks, void** pointer, size_t bytes, int access) {
  *pointer = mmap(nullptr, bytes + 1, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  Lock lock;
  blocks[static_cast<char*>(*pointer)] = {bytes, current_device};
  return cudaSuccess;
}

cudaError_t unmap_block(Blocks& blocks, void* pointer, Block& block) {
  Lock lock;
  auto node = blocks.extract(static_cast<char*>(pointer));
  if (!node) return fail(cudaErrorInvalidValue);
  block = node.mapped();
  munmap(pointer, block.bytes + 1);
  return cudaSuccess;
}

void count_use(int device, int64_t bytes) {
  Lock lock;
  used_bytes[device] += bytes;
  publish_use(installed_index(device), used_bytes[device]);
}

void move_value(void* to, const void* from, size_t bytes, cudaMemcpyKind direction) {
  if (bytes > KEPT_BYTES) {
    if (direction == cudaMemcpyDeviceToHost) memset(to, 0, bytes);
    return;
  }
  Lock lock;
  std::string value(bytes, 0);
  if (direction == cudaMemcpyHostToDevice) {
    value.assign(static_cast<const char*>(from), bytes);
  } else if (values.count(from) && values[from].size() == bytes) {
    value = values[from];
  }
  if (direction == cudaMemcpyDeviceToHost) {
    memcpy(to, value.data(), bytes);
    values.erase(from);  // the address will be reused, and no kernel will overwrite the value
  } else {
    values[to] = value;
  }
}

}  // namespace

bool is_on_device(const void* pointer) {
  return block_at(device_blocks, pointer);
}

void repeat_value(const void* from, void* to, int times) {
  Lock lock;
  if (!values.count(from)) return;
  std::string value = values[from];
  for (int index = 0; index < times; index++) {
    values[static_cast<char*>(to) + index * value.size()] = value;
  }
}

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  TRACED_CALL(cudaMalloc, v3020);
  CHECK(refuse_if_unsafe());
  usleep(ALLOCATION_US);
  Lock lock;
  if (used_bytes[current_device] + bytes > device_bytes()) return fail(cudaErrorMemoryAllocation);
  CHECK(map_block(device_blocks, pointer, bytes, PROT_NONE));
  count_use(current_device, bytes);
  return cudaSuccess;
}

// Docs: it may synchronise. Here it always does.
cudaError_t cudaFree(void* pointer) {
  TRACED_CALL(cudaFree, v3020);
  if (!pointer) return cudaSuccess;
  CHECK(refuse_if_unsafe());
  CHECK(wait_for_device());
  usleep(ALLOCATION_US);
  Block block;
  CHECK(unmap_block(device_blocks, pointer, block));
  count_use(block.device, -block.bytes);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  TRACED_CALL(cudaMemGetInfo, v3020);
  Lock lock;
  *total = device_bytes();
  *free = *total - used_bytes[current_device];
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  TRACED_CALL(cudaHostAlloc, v3020);
  CHECK(refuse_if_unsafe());
  return map_block(pinned_blocks, pointer, bytes, PROT_READ | PROT_WRITE);
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return cudaHostAlloc(pointer, bytes, 0);
}

cudaError_t cudaFreeHost(void* pointer) {
  CALL();
  if (!pointer) return cudaSuccess;
  CHECK(refuse_if_unsafe());
  Block block;
  return unmap_block(pinned_blocks, pointer, block);
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  CALL();
  Lock lock;
  pinned_blocks[static_cast<char*>(pointer)] = {bytes, current_device};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  CALL();
  Lock lock;
  pinned_blocks.erase(static_cast<char*>(pointer));
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  CALL();
  Lock lock;
  *out = {};
  out->device = current_device;
  out->devicePointer = out->hostPointer = const_cast<void*>(pointer);
  if (const Block* block = block_at(device_blocks, pointer)) {
    out->type = cudaMemoryTypeDevice;
    out->device = block->device;
  } else if (block_at(pinned_blocks, pointer)) {
    out->type = cudaMemoryTypeHost;
  }
  return cudaSuccess;
}

// Docs: with pageable memory this may block, and with pinned memory it should not. On an H100 it
// blocks on the way to the host, and on the way to the device with 4 MB but not with 1 MB.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t handle) {
  TRACED_CALL(cudaMemcpyAsync, v3020);
  bool up = !is_on_device(from);
  bool down = !is_on_device(to);
  if (up && down) {
    memmove(to, from, bytes);
    return cudaSuccess;
  }
  Work work{Work::COPY};
  work.bytes = bytes;
  work.pinned = block_at(pinned_blocks, up ? from : to);
  work.direction = cudaMemcpyDeviceToDevice;
  double rate = MEMORY_BYTES_PER_NS / 2;
  if (up || down) {
    work.direction = up ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    rate = work.pinned ? PINNED_BYTES_PER_NS : PAGEABLE_BYTES_PER_NS;
  }
  work.length = TRANSFER_LATENCY + bytes / rate;
  move_value(to, from, bytes, work.direction);

  Stream& stream = stream_of(handle);
  CHECK(submit(stream, work, call.correlation));
  bool blocks = !work.pinned && (down || (up && bytes > STAGED_BYTES));
  return blocks && !is_capturing(stream) ? wait_for(last_of(stream)) : cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind direction) {
  CHECK(cudaMemcpyAsync(to, from, bytes, direction, nullptr));
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void*, int, size_t bytes, cudaStream_t stream) {
  TRACED_CALL(cudaMemsetAsync, v3020);
  Work work{Work::FILL};
  work.bytes = bytes;
  work.length = TRANSFER_LATENCY + bytes / MEMORY_BYTES_PER_NS;
  return submit(stream_of(stream), work, call.correlation);
}

// Docs: on the device's memory, this does not wait either.
cudaError_t cudaMemset(void* pointer, int value, size_t bytes) {
  return cudaMemsetAsync(pointer, value, bytes, nullptr);
}

}
