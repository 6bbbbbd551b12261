// The part of the driver's API that torch and Triton use: contexts, and kernels that are compiled
// at run time. A module's code is never read, so such a kernel is only a name.
//
// A thread's context is taken to be that of its device, if there is one. A real thread has none
// until it makes a call that needs one.
#include <dlfcn.h>

#include <set>

#include "simulator.h"

using namespace sim;

namespace {

auto& function_names = *new std::set<std::string>;

CUcontext context_of(int device) {
  return reinterpret_cast<CUcontext>(uintptr_t(device + 1));
}

bool has_context(int device) {
  Lock lock;
  return contexts >> device & 1;
}

CUresult not_simulated() {
  return CUDA_ERROR_NOT_SUPPORTED;
}

}  // namespace

extern "C" {

// torch asks for all that it might need at once, and fails if one is missing.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(not_simulated);
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  static thread_local char words[40];
  snprintf(words, sizeof words, "error %d of the simulated driver", error);
  *text = words;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  return CUresult(cudaDriverGetVersion(version));
}

CUresult cuDeviceGetCount(int* count) {
  *count = device_count();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(name), device));
}

// Docs: this only reports whether the context is active.
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  if (device >= device_count()) return CUDA_ERROR_INVALID_DEVICE;
  *flags = 0;
  *active = has_context(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  log_call(__func__, device);
  make_context(device);
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = has_context(current_device) ? context_of(current_device) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  if (!context) cuCtxGetCurrent(&context);
  *id = uintptr_t(context);
  return context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (context) current_device = reinterpret_cast<uintptr_t>(context) - 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_device;
  return has_context(current_device) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  auto* same = reinterpret_cast<cudaStreamCaptureStatus*>(status);
  return CUresult(cudaStreamIsCapturing(stream, same));
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute name, CUdeviceptr pointer) {
  if (name != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return not_simulated();
  if (!is_on_device(reinterpret_cast<void*>(pointer))) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(value) = pointer;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = reinterpret_cast<CUmodule>(&function_names);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char*) {
  return cuModuleLoadData(module, nullptr);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  Lock lock;
  *function = CUfunction(function_names.insert(name).first->c_str());
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction) {
  *value = 0;
  if (name == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  if (name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void**, void**) {
  auto* name = reinterpret_cast<const char*>(function);
  dim3 grid(grid_x, grid_y, grid_z);
  return CUresult(launch_named(stream, name, grid, dim3(block_x, block_y, block_z)));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ, 0,
                        config->hStream, nullptr, nullptr);
}

}
