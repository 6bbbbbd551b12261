// The devices, which have the properties of an A100, and their primary contexts.
//
// On an H100: asking about a device makes no context.
#include "simulator.h"

namespace sim {
namespace {

const auto& ATTRIBUTES = *new std::map<int, int>{
    {cudaDevAttrClockRate, FULL_CLOCK_MHZ * 1000},
    {cudaDevAttrComputeCapabilityMajor, 8},
    {cudaDevAttrGlobalMemoryBusWidth, 5120},
    {cudaDevAttrL2CacheSize, 40 << 20},
    {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
    {cudaDevAttrMaxGridDimX, INT32_MAX},
    {cudaDevAttrMaxRegistersPerBlock, 65536},
    {cudaDevAttrMaxSharedMemoryPerBlock, 49152},
    {cudaDevAttrMaxSharedMemoryPerBlockOptin, 166912},
    {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 167936},
    {cudaDevAttrMaxThreadsPerBlock, 1024},
    {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
    {cudaDevAttrMemoryClockRate, MEMORY_CLOCK_MHZ * 1000},
    {cudaDevAttrMultiProcessorCount, 108},
    {cudaDevAttrWarpSize, 32},
};

int attribute(int name) {
  auto found = ATTRIBUTES.find(name);
  return found == ATTRIBUTES.end() ? 0 : found->second;
}

// Docs: CUDA_VISIBLE_DEVICES picks and renumbers devices, up to its first entry that is none.
// Only indices are understood here.
std::vector<int> visible_devices() {
  std::vector<int> indices;
  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  if (!chosen) {
    for (int index = 0; index < installed_devices(); index++) indices.push_back(index);
    return indices;
  }
  std::istringstream list(chosen);
  for (int index; list >> index && index >= 0 && index < installed_devices(); list.ignore()) {
    indices.push_back(index);
  }
  return indices;
}

}  // namespace

int device_count() {
  return visible_devices().size();
}

// The number that NVML knows the device by.
int installed_index(int device) {
  auto indices = visible_devices();
  return size_t(device) < indices.size() ? indices[device] : device;
}

void make_context(int device) {
  Lock lock;
  if (contexts >> device & 1) return;
  contexts |= 1 << device;
  publish_use(installed_index(device), 0);
}

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = DRIVER_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

// Docs: this makes the device's context at once. Before CUDA 12 it did not. torch's device guard
// calls it, though on its way out only for a device that has a context already.
cudaError_t cudaSetDevice(int device) {
  log_call(__func__, device);
  if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
  current_device = device;
  make_context(device);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  TRACED_CALL(cudaDeviceSynchronize, v3020);
  CHECK(refuse_if_device_captures());
  CHECK(refuse_if_unsafe());
  return wait_for_device();
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  snprintf(text, size, "0000:%02X:00.0", installed_index(device));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  *value = attribute(name);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  *out = {};
  strcpy(out->name, DEVICE_NAME);
  out->uuid.bytes[15] = out->pciBusID = installed_index(device);
  out->totalGlobalMem = device_bytes();
  out->unifiedAddressing = 1;
  out->major = attribute(cudaDevAttrComputeCapabilityMajor);
  out->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  out->warpSize = attribute(cudaDevAttrWarpSize);
  out->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  out->maxThreadsDim[0] = out->maxThreadsDim[1] = out->maxThreadsPerBlock;
  out->maxThreadsDim[2] = 64;
  out->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
  out->maxGridSize[1] = out->maxGridSize[2] = 65535;
  out->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  out->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  out->regsPerBlock = out->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  out->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  out->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  out->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  out->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  out->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  return cudaSuccess;
}

}
