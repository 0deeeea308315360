// Every update.
#pragma once

#include "updates/adamw.h"
#include "updates/add_noise.h"
#include "updates/blend.h"

namespace torchrand::TR_TARGET {

// Calls use.operator()<U>() with the update of this kind, in this precision.
template <class T>
void with_update(UpdateKind kind, auto use) {
  if (kind == UpdateKind::kAddNoise) use.template operator()<AddNoise<T>>();
  else if (kind == UpdateKind::kBlend) use.template operator()<Blend<T>>();
  else use.template operator()<AdamW<T>>();
}

}  // namespace torchrand::TR_TARGET
