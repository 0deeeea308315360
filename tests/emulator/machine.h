// Runs a Program's blocks, one after another, with warps, barriers and shared memory. It checks the
// bounds and the alignment of every access.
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
        frame_((program.frame_bytes + 15) / 16 * 16),
        arguments_(program.argument_bytes),
        frames_(size_t(threads) * frame_),
        warps_(threads / kLanes) {
    require(threads % kLanes == 0 && threads > 0 && threads <= 1024, "invalid block size");
    for (const auto [offset, bytes] : program.arguments)
      std::memcpy(&arguments_[offset], *arguments++, bytes);
    for (int w = 0; w < threads / kLanes; ++w) {
      warps_[w].first_thread = w * kLanes;
      warps_[w].registers.resize(program.registers);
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
    shared_.assign(program_.shared_bytes, char(0xA5));  // which a kernel must not rely on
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
          if (!warp.ready && warp.meeting) meet(warp);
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
  struct Warp {
    std::vector<Register> registers;
    int next[kLanes], first_thread;   // each thread's instruction
    Lanes alive, ready, meeting = 0;  // the last wait for each other at a shuffle, vote or barrier
  };

  uintptr_t frame_of(uint64_t thread) const { return uintptr_t(frames_.data()) + thread * frame_; }

  // Runs some of the ready threads, until they part, wait, or catch up with others.
  void advance(Warp& warp) {
    Lanes group = order_ == Order::kForward ? warp.ready & -warp.ready : std::bit_floor(warp.ready);
    int at = warp.next[std::countr_zero(group)], others = INT32_MAX;
    if (order_ == Order::kLockstep) {
      for_each_lane(warp.ready, [&](int i) { at = std::min(at, warp.next[i]); });
      group = 0;
      for_each_lane(warp.ready, [&](int i) {
        if (warp.next[i] == at) group |= Lanes{1} << i;
        else others = std::min(others, warp.next[i]);
      });
    }
    Register* const registers = warp.registers.data();
    const auto send = [&](Lanes lanes, int to) {
      for_each_lane(lanes, [&](int i) { warp.next[i] = to; });
    };
    while (at < others) {
      const Instruction& now = program_.code[at++];
      Lanes active = group;
      if (now.guard >= 0) {
        Lanes set = 0;
        for (int i = 0; i < kLanes; ++i) set |= Lanes(registers[now.guard].lane[i] != 0) << i;
        if (!(active &= now.guard_is_negated ? ~set : set)) continue;
      }
      if (now.kind == Kind::kArithmetic) {
        now.arithmetic(registers, now.operands, active);
      } else if (now.kind <= Kind::kAtomicMax) {
        for_each_lane(active, [&](int i) { access(warp, now, i); });
      } else if (now.kind == Kind::kBranch && active == group) {
        at = now.target;
      } else {
        send(group, at);
        uint64_t* const back = registers[now.operands[0]].lane;
        switch (now.kind) {
          case Kind::kCall: for_each_lane(active, [&](int i) { back[i] = at; }); [[fallthrough]];
          case Kind::kBranch: return send(active, now.target);
          case Kind::kReturn:
            return for_each_lane(active, [&](int i) { warp.next[i] = int(back[i]); });
          case Kind::kAssert: throw AssertionFailed();
          case Kind::kExit: warp.alive &= ~active; break;
          case Kind::kBarrier: break;
          default: warp.meeting |= active;
        }
        warp.ready &= ~active;
        return;
      }
    }
    send(group, at);
  }

  // A shuffle, a vote or a warp's barrier. Only those of the whole warp are known.
  void meet(Warp& warp) {
    const int first = std::countr_zero(warp.meeting);
    const Instruction& now = program_.code[warp.next[first] - 1];
    const auto lanes = [&](int operand) { return warp.registers[now.operands[operand]].lane; };
    const int mask = now.kind == Kind::kShuffle ? 5 : now.kind == Kind::kVote ? 2 : 0;
    bool are_together = warp.meeting == ~Lanes{0} && Lanes(lanes(mask)[first]) == ~Lanes{0};
    for (const int next : warp.next) are_together &= next == warp.next[first];
    require(are_together, "only some threads of a warp reached a shuffle, vote or barrier");
    if (now.kind == Kind::kVote) {
      std::fill_n(lanes(0), kLanes, std::any_of(lanes(1), lanes(1) + kLanes, std::identity{}));
    } else if (now.kind == Kind::kShuffle) {
      const Register given = warp.registers[now.operands[2]];
      for (int i = 0; i < kLanes; ++i) {
        require(uint32_t(lanes(4)[i]) == kLanes - 1, "a shuffle within part of a warp is unknown");
        lanes(0)[i] = given.lane[i ^ (lanes(3)[i] % kLanes)], lanes(1)[i] = true;
      }
    }
    warp.ready = std::exchange(warp.meeting, 0);
  }

  char* checked_address(const Warp& warp, const Instruction& now, int lane) {
    uintptr_t address = warp.registers[now.operands[now.values]].lane[lane] + now.offset;
    const int bytes = now.bytes * now.values;
    const auto within = [&](const Region& region) {
      return region.allows(address, bytes, now.kind != Kind::kLoad);
    };
    bool is_inside = false;
    if (now.space == Space::kShared) {
      address = uint32_t(address), is_inside = within({0, shared_.size(), true});
      address += uintptr_t(shared_.data());
    } else if (now.space != Space::kGlobal) {
      const uintptr_t own = frame_of(warp.first_thread + lane),
                      given = uintptr_t(arguments_.data());
      is_inside =
          within({given, given + arguments_.size(), false}) || within({own, own + frame_, true});
    }
    if (!is_inside && now.space <= Space::kGlobal)
      is_inside = std::ranges::any_of(tensors_, within);
    require(is_inside, "an access is out of bounds");
    require((address & (bytes - 1)) == 0, "an access is misaligned");
    return reinterpret_cast<char*>(address);
  }

  void access(Warp& warp, const Instruction& now, int lane) {
    char* address = checked_address(warp, now, lane);
    const auto operand = [&](int i) -> uint64_t& {
      return warp.registers[now.operands[i]].lane[lane];
    };
    const auto move = [&]<class T>(T* memory) {
      using Signed = std::make_signed_t<T>;
      for (int i = 0; i < now.values; ++i) {
        const T old = memory[i], given = T(operand(now.kind > Kind::kStore ? 2 : i));
        if (now.kind == Kind::kStore) memory[i] = given;
        else operand(i) = now.is_signed ? uint64_t(Signed(old)) : old;
        if (now.kind == Kind::kAtomicAdd) memory[i] += given;
        if (now.kind == Kind::kAtomicMax) memory[i] = std::max(Signed(old), Signed(given));
      }
    };
    if (now.bytes == 8) move(reinterpret_cast<uint64_t*>(address));
    else if (now.bytes == 4) move(reinterpret_cast<uint32_t*>(address));
    else if (now.bytes == 2) move(reinterpret_cast<uint16_t*>(address));
    else move(reinterpret_cast<uint8_t*>(address));
  }

  const Program& program_;
  const std::span<const Region> tensors_;
  const Order order_;
  const size_t frame_;
  std::vector<char> arguments_, frames_, shared_;
  std::vector<Warp> warps_;
};

}  // namespace ptx
