// The one handler that XLA calls. Its attributes name the kernel.
#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace onnx2jax {
namespace {

namespace ffi = xla::ffi;

constexpr std::size_t kMostTensors = 12;

Type type_of(const ffi::AnyBuffer& buffer) {
    switch (buffer.element_type()) {
        case ffi::F32:
            return Type::kFloat32;
        case ffi::S32:
            return Type::kInt32;
        case ffi::PRED:
            return Type::kBool;
        default:
            return Type::kOther;
    }
}

Tensor tensor_of(const ffi::AnyBuffer& buffer) {
    const auto shape = buffer.dimensions();
    if (shape.size() > kMostAxes) return {nullptr, Type::kOther, 0, {}};
    Tensor tensor{buffer.untyped_data(), type_of(buffer), static_cast<int>(shape.size()), {}};
    std::copy(shape.begin(), shape.end(), tensor.shape);
    return tensor;
}

// XLA maps a large program's temporaries afresh in each call. Small pages would fault one by one.
void ask_for_large_pages([[maybe_unused]] const ffi::AnyBuffer& result) {
#ifdef MADV_HUGEPAGE
    constexpr std::size_t kLargePage = std::size_t{2} << 20;
    void* start = result.untyped_data();
    std::size_t size = result.size_bytes();
    if (size >= 2 * kLargePage && std::align(kLargePage, kLargePage, start, size) != nullptr) {
        madvise(start, size - (size % kLargePage), MADV_HUGEPAGE);
    }
#endif
}

void schedule(void* pool, void (*work)(void*), void* argument) {
    static_cast<ffi::ThreadPool*>(pool)->Schedule([=] { work(argument); });
}

ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view instruction_set, std::string_view kernel,
                  ffi::Span<const Index> integers, ffi::Span<const float> floats) {
    const std::string name(kernel);
    const auto refused = [&](const char* reason) {
        return ffi::Error::InvalidArgument("onnx2jax's kernel '" + name + "' failed: " + reason);
    };
    if (operands.size() + results.size() > kMostTensors) return refused("it has too many operands");
    Tensor tensors[kMostTensors];
    Index count = 0;
    for (std::size_t index = 0; index < operands.size(); ++index) {
        auto buffer = operands.get<ffi::AnyBuffer>(index);
        if (!buffer.has_value()) return refused("an operand is no tensor");
        tensors[count++] = tensor_of(*buffer);
    }
    for (std::size_t index = 0; index < results.size(); ++index) {
        auto buffer = results.get<ffi::AnyBuffer>(index);
        if (!buffer.has_value()) return refused("a result is no tensor");
        tensors[count++] = tensor_of(**buffer);
        ask_for_large_pages(**buffer);
    }
    const Call call{{tensors, count},
                    {integers.begin(), static_cast<Index>(integers.size())},
                    {floats.begin(), static_cast<Index>(floats.size())},
                    {std::max(static_cast<int>(pool.num_threads()), 1), &pool, schedule}};
    const char* reason = run(std::string(instruction_set).c_str(), name.c_str(), call);
    return reason == nullptr ? ffi::Error::Success() : refused(reason);
}

XLA_FFI_DEFINE_HANDLER(kHandler, handle,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<std::string_view>("instruction_set")
                           .Attr<std::string_view>("kernel")
                           .Attr<ffi::Span<const Index>>("integers")
                           .Attr<ffi::Span<const float>>("floats"));

}  // namespace
}  // namespace onnx2jax

extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* onnx2jax_handler(
    XLA_FFI_CallFrame* frame) {
    return onnx2jax::kHandler(frame);
}
