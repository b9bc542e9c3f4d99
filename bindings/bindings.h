// Every function and method that an interpreter can call: its schema, and the C++ function that
// turns its arguments into a call of the core. torchbind/ and python/extension/ each instantiate
// these tables with conversions of their own, so neither is built on the other.
//
// A `define(schema, fn)` adds a function. A class has `method`, `initializer` and `unpickler`,
// which take the same. The schemas are written out, rather than inferred, because saved models name
// them: they are part of the file format.
#pragma once

#include "bindings/calls.h"
#include "bindings/frontend.h"
#include "bindings/functional.h"
#include "bindings/process_group.h"
#include "bindings/process_group_nccl.h"
#include "bindings/store.h"
#include "bindings/work.h"
