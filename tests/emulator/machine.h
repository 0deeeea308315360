// Runs a Program's blocks, one after another, with warps, barriers and shared memory. It checks the
// bounds and the alignment of every access. Registers and memory start with garbage, so a kernel
// that reads one before writing it gives wrong values.
#pragma once

#include <span>

#include "program.h"

namespace ptx {

// Which threads run next. CUDA allows any order that respects the barriers.
enum class Order {
  kLockstep,  // the threads of a warp go together, which is also the quickest to emulate
  kForward,   // each thread, from the first, goes alone as far as its next barrier
  kBackward,  // the same from the last thread, and from the last block
};

struct Region {
  uintptr_t begin, end;
  bool is_writable;

  bool allows(uintptr_t address, int bytes, bool writes) const {
    return begin <= address && address + bytes <= end && (is_writable || !writes);
  }
};

struct AssertionFailed : std::logic_error {
  AssertionFailed() : logic_error("device-side assert triggered") {}
};

class Machine {
 public:
  Machine(const Program& program, void** arguments, int threads, std::span<const Region> tensors,
          Order order)
      : program_(program),
        tensors_(tensors),
        order_(order),
        frame_bytes_((program.frame_bytes + 15) / 16 * 16),
        arguments_(program.argument_bytes),
        frames_(size_t(threads) * frame_bytes_),
        warps_(threads / kLanes) {
    require(threads % kLanes == 0 && threads > 0 && threads <= 1024, "invalid block size");
    for (const auto [offset, bytes] : program.arguments)
      std::memcpy(&arguments_[offset], *arguments++, bytes);
    for (int w = 0; w < threads / kLanes; ++w) {
      warps_[w].first_thread = w * kLanes;
      warps_[w].registers.resize(program.registers);
      poison(warps_[w].registers);
      for (const Constant& constant : program.constants) {
        for (int i = 0; i < kLanes; ++i) {
          const uint64_t thread = w * kLanes + i;
          const uint64_t origins[] = {0, frame_of(thread), uintptr_t(arguments_.data()), thread, 0};
          warps_[w].registers[constant.index].lane[i] = constant.bits + origins[constant.origin];
        }
      }
    }
    if (order == Order::kBackward) std::ranges::reverse(warps_);
  }

  void run_block(int64_t block) {
    shared_.assign(program_.shared_bytes, kPoisonByte);
    std::ranges::fill(frames_, kPoisonByte);
    for (Warp& warp : warps_) {
      std::ranges::fill(warp.next, program_.start);
      warp.ready = warp.alive = ~Lanes{0};
      for (const Constant& constant : program_.constants)
        if (constant.origin == Constant::kBlock)
          std::ranges::fill(warp.registers[constant.index].lane, block);
    }
    // Each round ends with every thread at the barrier, or gone.
    while (std::ranges::any_of(warps_, &Warp::alive)) {
      for (Warp& warp : warps_) {
        for (warp.ready = warp.alive; warp.ready;) {
          advance(warp);
          if (!warp.ready && warp.synchronising) synchronise(warp);
        }
      }
      int barrier = -1;
      for (const Warp& warp : warps_) {
        for_each_lane(warp.alive, [&](int i) {
          if (barrier < 0) barrier = warp.next[i];
          require(warp.next[i] == barrier, "the threads of a block wait at different barriers");
        });
      }
    }
  }

 private:
  static constexpr char kPoisonByte = char(0xA5);

  // A quarter of the lanes get 0, so that a predicate is true in some threads and false in
  // others. It is done once for a launch: a later block finds what the one before it left.
  static void poison(std::vector<Register>& registers) {
    uint64_t state = 0;
    for (Register& each : registers) {
      for (uint64_t& lane : each.lane) {
        state += 0x9E3779B97F4A7C15;
        lane = state >> 62 ? state : 0;
      }
    }
  }

  struct Warp {
    std::vector<Register> registers;
    int first_thread;
    int next[kLanes];         // the instruction that each thread runs next
    Lanes alive;              // the threads that have not exited
    Lanes ready;              // those that are not waiting
    Lanes synchronising = 0;  // those that wait at a shuffle, a vote or the warp's barrier
  };

  uintptr_t frame_of(uint64_t thread) const {
    return uintptr_t(frames_.data()) + thread * frame_bytes_;
  }

  // Runs a group of ready threads that are at one instruction. It stops when they branch apart,
  // wait, or reach the instruction at which other ready threads stand.
  void advance(Warp& warp) {
    Lanes group = order_ == Order::kForward ? warp.ready & -warp.ready : std::bit_floor(warp.ready);
    int at = warp.next[std::countr_zero(group)], others_at = INT32_MAX;
    if (order_ == Order::kLockstep) {
      for_each_lane(warp.ready, [&](int i) { at = std::min(at, warp.next[i]); });
      group = 0;
      for_each_lane(warp.ready, [&](int i) {
        if (warp.next[i] == at) group |= Lanes{1} << i;
        else others_at = std::min(others_at, warp.next[i]);
      });
    }
    Register* const registers = warp.registers.data();
    const auto set_next = [&](Lanes lanes, int to) {
      for_each_lane(lanes, [&](int i) { warp.next[i] = to; });
    };
    while (at < others_at) {
      const Instruction& instruction = program_.code[at++];
      Lanes active = group;
      if (instruction.guard >= 0) {
        Lanes set = 0;
        for (int i = 0; i < kLanes; ++i)
          set |= Lanes(registers[instruction.guard].lane[i] != 0) << i;
        if (!(active &= instruction.guard_is_negated ? ~set : set)) continue;
      }
      if (instruction.kind == Kind::kArithmetic) {
        instruction.arithmetic(registers, instruction.operands, active);
      } else if (instruction.kind <= Kind::kAtomicMax) {
        for_each_lane(active, [&](int i) { access(warp, instruction, i); });
      } else if (instruction.kind == Kind::kBranch && active == group) {
        at = instruction.target;
      } else {
        set_next(group, at);
        uint64_t* const return_to = registers[instruction.operands[0]].lane;
        switch (instruction.kind) {
          case Kind::kCall:
            for_each_lane(active, [&](int i) { return_to[i] = at; });
            [[fallthrough]];
          case Kind::kBranch: return set_next(active, instruction.target);
          case Kind::kReturn:
            return for_each_lane(active, [&](int i) { warp.next[i] = int(return_to[i]); });
          case Kind::kAssert: throw AssertionFailed();
          case Kind::kExit: warp.alive &= ~active; break;
          case Kind::kBarrier: break;
          default: warp.synchronising |= active;
        }
        warp.ready &= ~active;
        return;
      }
    }
    set_next(group, at);
  }

  // Completes a shuffle, a vote or a warp's barrier. Only those of the whole warp are supported.
  void synchronise(Warp& warp) {
    const int first = std::countr_zero(warp.synchronising);
    const Instruction& instruction = program_.code[warp.next[first] - 1];
    const auto lanes = [&](int operand) {
      return warp.registers[instruction.operands[operand]].lane;
    };
    const int mask = instruction.kind == Kind::kShuffle ? 5
                     : instruction.kind == Kind::kVote  ? 2
                                                        : 0;
    bool are_together = warp.synchronising == ~Lanes{0} && Lanes(lanes(mask)[first]) == ~Lanes{0};
    for (const int next : warp.next) are_together &= next == warp.next[first];
    require(are_together, "only some threads of a warp reached a shuffle, vote or barrier");
    if (instruction.kind == Kind::kVote) {
      std::fill_n(lanes(0), kLanes, std::any_of(lanes(1), lanes(1) + kLanes, std::identity{}));
    } else if (instruction.kind == Kind::kShuffle) {
      const Register given = warp.registers[instruction.operands[2]];
      for (int i = 0; i < kLanes; ++i) {
        require(uint32_t(lanes(4)[i]) == kLanes - 1, "a shuffle within part of a warp is unknown");
        lanes(0)[i] = given.lane[i ^ (lanes(3)[i] % kLanes)], lanes(1)[i] = true;
      }
    }
    warp.ready = std::exchange(warp.synchronising, 0);
  }

  char* checked_address(const Warp& warp, const Instruction& instruction, int lane) {
    uintptr_t address =
        warp.registers[instruction.operands[instruction.values]].lane[lane] + instruction.offset;
    const int bytes = instruction.bytes * instruction.values;
    const auto within = [&](const Region& region) {
      return region.allows(address, bytes, instruction.kind != Kind::kLoad);
    };
    bool is_inside = false;
    if (instruction.space == Space::kShared) {
      address = uint32_t(address), is_inside = within({0, shared_.size(), true});
      address += uintptr_t(shared_.data());
    } else if (instruction.space != Space::kGlobal) {
      const uintptr_t own = frame_of(warp.first_thread + lane),
                      given = uintptr_t(arguments_.data());
      is_inside = within({given, given + arguments_.size(), false}) ||
                  within({own, own + frame_bytes_, true});
    }
    if (!is_inside && instruction.space <= Space::kGlobal)
      is_inside = std::ranges::any_of(tensors_, within);
    require(is_inside, "an access is out of bounds");
    require((address & (bytes - 1)) == 0, "an access is misaligned");
    return reinterpret_cast<char*>(address);
  }

  void access(Warp& warp, const Instruction& instruction, int lane) {
    char* address = checked_address(warp, instruction, lane);
    const auto operand = [&](int i) -> uint64_t& {
      return warp.registers[instruction.operands[i]].lane[lane];
    };
    const auto move = [&]<class T>(T* memory) {
      using Signed = std::make_signed_t<T>;
      for (int i = 0; i < instruction.values; ++i) {
        const T old = memory[i], given = T(operand(instruction.kind > Kind::kStore ? 2 : i));
        if (instruction.kind == Kind::kStore) memory[i] = given;
        else operand(i) = instruction.is_signed ? uint64_t(Signed(old)) : old;
        if (instruction.kind == Kind::kAtomicAdd) memory[i] += given;
        if (instruction.kind == Kind::kAtomicMax) memory[i] = std::max(Signed(old), Signed(given));
      }
    };
    if (instruction.bytes == 8) move(reinterpret_cast<uint64_t*>(address));
    else if (instruction.bytes == 4) move(reinterpret_cast<uint32_t*>(address));
    else if (instruction.bytes == 2) move(reinterpret_cast<uint16_t*>(address));
    else move(reinterpret_cast<uint8_t*>(address));
  }

  const Program& program_;
  const std::span<const Region> tensors_;
  const Order order_;
  const size_t frame_bytes_;
  std::vector<char> arguments_, frames_, shared_;
  std::vector<Warp> warps_;
};

}  // namespace ptx
