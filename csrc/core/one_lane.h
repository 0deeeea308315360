// The lane type of targets that compute an element at a time: portable C++ and CUDA.
#pragma once

#include "core/scalar.h"

namespace torchrand::TR_TARGET {

constexpr int kLanes = 1;
template <class T>
using Lanes = T;
template <class T>
using Mask = bool;

}  // namespace torchrand::TR_TARGET
