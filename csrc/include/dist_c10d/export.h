#pragma once

// The library is built with hidden visibility; this marks what programs may link against.
#define DIST_C10D_API __attribute__((visibility("default")))
