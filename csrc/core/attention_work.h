// One pass of attention with dropout, as plain data. Like work.h, it defines no function.
#pragma once

#include "core/work.h"

namespace torchrand {

struct AttentionWork {
  // Each is a matrix for every head. kResult is the output in forward, and its gradient in
  // backward. The last two are the keys and the positions of the stream, and lie as the weights do.
  enum Part { kQ, kK, kV, kMask, kResult, kDq, kDk, kDv, kDmask, kKeys, kPositions, kParts };

  struct Matrix {
    void* data;  // null for a part that is not there
    DType dtype;
    int64_t head, row, column;  // strides, in elements. The first is within a group of heads.
  } part[kParts];

  // The batch, and then the groups of heads, each of which has one matrix of keys and of values.
  struct Axis {
    int64_t size, stride[kParts];
  } axis[kMaxAxes];
  int axes;

  int64_t heads;  // in a group
  int64_t queries, keys, width, value_width;
  double p, q_scale, k_scale;  // the scale of the scores is the product of the last two
  bool is_causal, is_backward;

  Key key;  // if kKeys has no data
  int64_t key_gap;
  uint64_t start;
};

// The most keys, and the widest head. The bytes of a group's working memory then fit an int64.
constexpr int64_t kMostAttended = 1 << 24;

}  // namespace torchrand
