#pragma once

#include <gtest/gtest.h>

#include <string>

#include "dist_c10d/errors.h"

namespace dist_c10d::testing {

constexpr size_t kMiB = size_t{1} << 20;

/// Succeeds if `fn` throws exactly `Expected`, with `text` in its message.
template <class Expected, class Fn>
::testing::AssertionResult throws(Fn fn, const std::string& text = "") {
  try {
    fn();
  } catch (const Expected& error) {
    const std::string message = error.what();
    const std::string prefix = c10::str("[dist_c10d:", to_string(error.kind()), "] ");
    if (message.starts_with(prefix) && message.find(text) != std::string::npos) {
      return ::testing::AssertionSuccess();
    }
    return ::testing::AssertionFailure() << "the message is: " << message;
  } catch (const std::exception& error) {
    return ::testing::AssertionFailure() << "another exception: " << error.what();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

/// A suite that runs on each CPU backend.
class OnCpuBackends : public ::testing::TestWithParam<std::string> {};

#define RUN_ON_CPU_BACKENDS(suite)                                    \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values("shm", "gloo"), \
                           [](const auto& info) { return info.param; })

}  // namespace dist_c10d::testing
