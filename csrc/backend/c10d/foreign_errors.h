#pragma once

#include <exception>

namespace dist_c10d {

/// For an adopted or registered backend. Nobody watches its members and c10d's errors carry no
/// code, so their wording is all that there is to choose a kind by.
[[noreturn]] void throw_foreign_error(const std::exception& error);

}  // namespace dist_c10d
