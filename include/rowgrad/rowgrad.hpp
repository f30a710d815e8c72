// The whole public interface.
#pragma once

#include "rowgrad/backward.hpp"
#include "rowgrad/batch.hpp"
#include "rowgrad/buffer.hpp"
#include "rowgrad/context.hpp"
#include "rowgrad/error.hpp"
#include "rowgrad/explain.hpp"
#include "rowgrad/files.hpp"
#include "rowgrad/forward.hpp"
#include "rowgrad/limits.hpp"
#include "rowgrad/map.hpp"
#include "rowgrad/optimizer.hpp"
#include "rowgrad/step.hpp"
#include "rowgrad/tables.hpp"
#include "rowgrad/types.hpp"

/// Embedding lookups and their backward passes, with the same bits on every back end.
///
/// Describe the tables once with Tables. A training step is then forward(), and later backward(),
/// on buffers that you own. Neither allocates. Every failure is an Error. Anything in
/// `rowgrad::detail` may change in any release.
namespace rowgrad {}
