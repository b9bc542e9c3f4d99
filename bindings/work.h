// The methods of `Work`.
#pragma once

#include <ATen/core/ivalue.h>

#include "bindings/arguments.h"

namespace dist_c10d::bindings {

void bind_work(const auto& work) {
  work.initializer("__init__() -> NoneType", [] { return Work(); })
      .method("wait(int timeout_ms=0) -> bool",
              [](const Work& self, Duration timeout) {
                self.wait(timeout);
                return true;
              })
      .method("wait_for(int timeout_ms) -> bool",
              [](const Work& self, Duration limit) { return self.wait_for(limit); })
      // Python objects of torchbind take their truth from this, and programs write `if work:`.
      .method("__len__() -> int", [](const Work&) { return 1; })
      .method("result() -> Tensor[]", [](const Work& self) { return self.result(); })
      .method("is_completed() -> bool", [](const Work& self) { return self.is_completed(); })
      .method("source_rank() -> int", [](const Work& self) { return self.source_rank(); })
      .method("get_future() -> Future(Tensor[])",
              [](const Work& self) { return self.get_future(); });
}

}  // namespace dist_c10d::bindings
