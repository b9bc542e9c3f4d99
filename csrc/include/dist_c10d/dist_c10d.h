// Everything a program needs. interop.h and mpi.h, which pull in others' headers, are left out.
#pragma once

#include "dist_c10d/all_gather_start.h"
#include "dist_c10d/collectives.h"
#include "dist_c10d/data_parallel.h"
#include "dist_c10d/errors.h"
#include "dist_c10d/functional.h"
#include "dist_c10d/load.h"
#include "dist_c10d/messages.h"
#include "dist_c10d/observe.h"
#include "dist_c10d/package.h"
#include "dist_c10d/process_group.h"
#include "dist_c10d/run_local.h"
#include "dist_c10d/setup.h"
#include "dist_c10d/store.h"
#include "dist_c10d/training.h"
#include "dist_c10d/types.h"
#include "dist_c10d/work.h"
