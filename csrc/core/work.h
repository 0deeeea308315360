// A draw as plain data: all that a driver is told. This header is shared by every target, so it
// holds no function: the linker could pick one target's copy for all of them.
#pragma once

#include <cstdint>

namespace torchrand {

enum class DType : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
  kFloat8E4M3,
  kFloat8E4M3Unsigned0,
  kFloat8E5M2,
  kFloat8E5M2Unsigned0,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

constexpr int kMaxAxes = 25;  // after merging
constexpr int kMaxInputs = 2;
constexpr int kMaxParams = 4;
constexpr int kPackedBits = 32;  // the positions that an element of a packing sampler covers

// Everything that varies along the axes. The position in the stream is one of them: a window is
// then a start and strides, and a mask shared along an axis is a stride of 0.
enum Operand {
  kOut,
  kKey,
  kPosition,
  kInput,
  kParam = kInput + kMaxInputs,
  kOperands = kParam + kMaxParams,
  // For a sampler that packs, this has no data. Its offset is a word's row less its first column.
  kSlack = kParam + 1,
};

struct Axis {
  int64_t size;
  int64_t stride[kOperands];  // in elements
};

struct Key {
  uint64_t seed, offset;
};

// The highest score, and the first class that has it.
struct Argmax {
  double score, index;
};

struct Work {
  int sampler;  // an index into Samplers
  int axes;     // at least 2; the one with the output's smallest stride is first
  Axis axis[kMaxAxes];
  void* data[kOperands];
  DType dtype[kOperands];
  int64_t key_gap;  // elements from a key's seed to its offset
  uint64_t start;   // the first element's position, less the key's offset

  // For a sampler that packs, the first axis is the bits of a word, and the output's stride is 0.
  // For a sampler that takes an argmax, the first axis is the classes, along which the output's
  // stride is 0. A row's classes are cut into this many segments, and each gets an Argmax.
  // For a sampler that filters, the first axis is the classes too, and they are one segment.
  int64_t segments;

  // An operand with no data has one value for all elements, which is held here.
  Key key;
  uint64_t constant[kMaxParams];  // the bits of the sampler's Param type
};

// An update changes a list of tensors in place: see core/update.h.
enum class UpdateKind { kAddNoise, kAdamW, kBlend };
constexpr int kMaxReads = 4;

struct ListNumbers {
  bool is_stochastic;
  int64_t terms;
  const double* scales;  // one for each term, on the tensors' device
  struct {
    double sign, decay, mean_rate, square_rate, epsilon;
  } adamw;
  struct {
    double x_weight, y_weight;
    bool is_lerp;
  } blend;
};

struct TensorNumbers {
  union {
    const Key* term_keys;  // on the tensor's device
    Key key;
  };
  double step_size, root_correction;  // AdamW's, which hold the corrections for its moments' bias
};

struct TensorUpdate {
  Work work;  // whose sampler and key are not used
  int64_t size;
  TensorNumbers own;
};

struct ListUpdate {
  UpdateKind kind;
  ListNumbers shared;
  const TensorUpdate* tensors;  // none of which is empty
  int64_t count;
};

// What the operator layer must know of a sampler to describe work for it.
struct Signature {
  const char* name;
  int inputs, params;
  DType value, param;
  bool takes_argmax, packs, filters;
};

}  // namespace torchrand
