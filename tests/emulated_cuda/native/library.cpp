// One translation unit, since parsing torch's headers is most of the build. Each part uses those above it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#define EXPORT extern "C"
using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::IValue;
using c10::Storage;
using Lock = std::lock_guard<std::mutex>;

constexpr int kMaxDevices = 64;
static int device_count = 0;
static thread_local DeviceIndex current_device = 0;

#include "memory.h"
#include "syncs.h"
#include "device.h"
#include "random.h"
#include "host_call.h"
#include "products.h"
#include "kernels.h"
#include "nccl.h"
