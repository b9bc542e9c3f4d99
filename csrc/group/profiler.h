#pragma once

#include <ATen/record_function.h>

#include <memory>
#include <string>

namespace dist_c10d {

/// Shows a scope in the PyTorch profiler as "dist_c10d::<name>". With no profiler it does nothing.
class ProfiledScope {
 public:
  explicit ProfiledScope(const char* name) {
    if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION)) [[unlikely]] {
      record_ = std::make_unique<at::RecordFunction>(*std::move(callbacks));
      record_->before(std::string("dist_c10d::") + name, c10::ArrayRef<const c10::IValue>());
    }
  }

 private:
  std::unique_ptr<at::RecordFunction> record_;
};

}  // namespace dist_c10d
