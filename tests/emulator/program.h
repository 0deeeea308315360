// Parses one kernel of a PTX text, with the functions that it calls.
//
// No function is recursive, so each has its own registers and its own part of a thread's frame. A
// number or an address in the code becomes a register that holds it.
#pragma once

#include <cstring>
#include <map>
#include <stdexcept>
#include <vector>

#include "instructions.h"

namespace ptx {

inline void require(bool holds, const char* what, std::string_view where = "") {
  if (!holds) throw std::runtime_error(std::string("PTX: ") + what + " " + std::string(where));
}

inline std::vector<std::string> split(std::string_view text, const char* separators) {
  std::vector<std::string> words;
  for (size_t at = 0, end; (at = text.find_first_not_of(separators, at)) != text.npos; at = end) {
    end = text.find_first_of(separators, at);
    words.emplace_back(text.substr(at, end - at));
  }
  return words;
}

enum class Kind {
  kArithmetic,
  kLoad,
  kStore,
  kAtomicAdd,
  kAtomicMax,
  kBranch,
  kCall,
  kReturn,
  kExit,
  kAssert,
  kBarrier,
  kWarpBarrier,
  kShuffle,
  kVote
};
enum class Space { kGeneric, kGlobal, kShared, kPrivate };

struct Instruction {
  Kind kind = Kind::kArithmetic;
  Arithmetic arithmetic = nullptr;
  int operands[6] = {};  // registers. An access has its values, and then its address.
  int guard = -1, target = 0;
  bool guard_is_negated = false, is_signed = false;
  Space space = Space::kGeneric;
  int bytes = 0, values = 1;
  int64_t offset = 0;
};

// A register that is set before the kernel starts, to `bits` plus the thread's frame address, the
// arguments' address, the thread's index or the block's, as `origin` says.
struct Constant {
  enum Origin { kNothing, kFrame, kArguments, kThread, kBlock } origin;
  int index;
  uint64_t bits;
};

class Program {
 public:
  struct Argument {
    int offset, bytes;
  };
  std::vector<Instruction> code;
  std::vector<Constant> constants;
  std::vector<Argument> arguments;
  int start, registers = 0, frame_bytes = 0, argument_bytes = 0, shared_bytes = 0;

  Program(std::string_view text, const std::string& kernel) {
    const size_t at = text.find(".entry " + kernel + "(");
    require(at != text.npos, "there is no kernel", kernel);
    const size_t first = text.rfind("\n.version", at);
    module_ = text.substr(first, text.find("\n.version", at) - first);
    start = parse(kernel, true);
  }

 private:
  // From the name in a function's header to the end of its body.
  std::string_view definition(const std::string& name, bool is_kernel) const {
    size_t at = module_.find(" " + name + "(");
    require(at != module_.npos, "there is no function", name);
    at = is_kernel ? at : module_.rfind('\n', at);
    size_t end = module_.find('{', at);
    for (int depth = 1; depth;) {
      end = module_.find_first_of("{}", end + 1);
      depth += module_[end] == '{' ? 1 : -1;
    }
    return module_.substr(at, end - at);
  }

  // Returns where the function starts. Its callees are placed before it. A warp in lockstep runs
  // the threads at the earliest instruction first, and so waits for a call to return.
  int parse(const std::string& function, bool is_kernel) {
    if (starts_.contains(function)) return starts_[function];
    const std::string_view text = definition(function, is_kernel);
    std::vector<std::vector<std::string>> statements;
    for (const std::string& each : split(text.substr(text.find('{')), ";:"))
      if (auto words = split(each, " \t\n,{}()[]|"); !words.empty()) statements.push_back(words);
    for (const auto& words : statements)
      if (words[0] == "call.uni" && callee(words) != "__assertfail") parse(callee(words), false);

    function_ = function;
    const auto header = split(text.substr(0, text.find('{')), " \t\n,()[]");
    for (size_t i = 0; i < header.size(); ++i)
      if (header[i] == ".param") declare(header, i, is_kernel);
    const int first = starts_[function] = int(code.size());
    std::map<std::string, int> labels;
    std::map<int, std::string> branches;
    for (size_t i = 0; i < statements.size(); ++i) {
      auto words = statements[i];
      Instruction next;
      if (words[0][0] == '@') {
        next.guard_is_negated = words[0][1] == '!';
        next.guard = operand(words[0].substr(1 + next.guard_is_negated));
        words.erase(words.begin());
      }
      if (words[0] == ".param") {  // a call's argument or result, which is the callee's own
        size_t call = i;
        while (statements[call][0] != "call.uni") ++call;
        callee_ = callee(statements[call]);
      } else if (words[0] == ".local" || words[0] == ".shared") {
        declare(words, 0, false);
      } else if (words[0][0] == '$') {
        labels[words[0]] = int(code.size());
      } else if (words[0] != ".reg" && words[0] != ".pragma") {
        if (words[0].starts_with("bra")) branches[int(code.size())] = words[1];
        decode(next, words, is_kernel);
      }
    }
    for (const auto& [at, label] : branches) code[at].target = labels.at(label);
    return first;
  }

  static const std::string& callee(const std::vector<std::string>& call) {
    return call[call[1] == "retval0" ? 2 : 1];
  }

  // A variable, as in ".param .align 8 .b8 name[16]" or ".param .b64 name".
  void declare(const std::vector<std::string>& words, size_t at, bool is_argument) {
    const bool is_shared = words[at] == ".shared", is_array = words[at + 1] == ".align";
    const std::string& name = words[at + (is_array ? 4 : 2)];
    const int bytes = is_array ? std::stoi(words[at + 5]) : std::stoi(words[at + 1].substr(2)) / 8;
    int& used = is_argument ? argument_bytes : is_shared ? shared_bytes : frame_bytes;
    used = (used + 15) / 16 * 16;
    if (is_argument) arguments.push_back({used, bytes});
    const auto origin = is_argument ? Constant::kArguments
                        : is_shared ? Constant::kNothing
                                    : Constant::kFrame;
    constant(name == "func_retval0" ? function_ + name : name, origin, used);
    used += bytes;
  }

  int constant(const std::string& name, Constant::Origin origin, uint64_t bits) {
    constants.push_back({origin, registers, bits});
    return names_[name] = registers++;
  }

  int operand(std::string name) {
    if (name == "func_retval0") name = function_ + name;
    if (name == "retval0") name = callee_ + "func_retval0";
    if (name.starts_with("param")) name = callee_ + "_param_" + name.substr(5);
    const bool is_special = name == "%tid.x" || name == "%ctaid.x";
    const bool is_register = !is_special && (name[0] == '%' || name == "to_refine");
    require(!is_register || name.find('.') == name.npos, "unknown special register", name);
    if (is_register) name += function_;
    if (names_.contains(name)) return names_[name];
    if (is_register) return names_[name] = registers++;
    if (is_special) return constant(name, name[1] == 't' ? Constant::kThread : Constant::kBlock, 0);
    // What remains of names is the text of an assertion, and the arguments that would print it.
    if (name[0] == '$' || name.starts_with("__")) return constant(name, Constant::kNothing, 0);
    const bool is_floating = name.starts_with("0f") || name.starts_with("0d");
    return constant(
        name, Constant::kNothing,
        is_floating ? std::stoull(name.substr(2), nullptr, 16) : std::stoull(name, nullptr, 0));
  }

  void decode(Instruction next, std::vector<std::string> words, bool is_kernel) {
    static const InstructionTable table;
    const auto parts = split(words[0], ".");
    const std::string &name = words[0], &verb = parts[0], &type = parts.back();
    if (verb == "mov" && words.size() == 4) return decode_pair(next, words);
    if (verb == "ld" || verb == "st" || name.starts_with("atom.shared")) {
      if (callee_ == "__assertfail" && words[1].starts_with("param")) return;
      next.kind = verb == "ld" ? Kind::kLoad : Kind::kStore;
      if (verb == "atom") next.kind = parts[2] == "add" ? Kind::kAtomicAdd : Kind::kAtomicMax;
      require(verb != "atom" || parts[2] == "add" || (parts[2] == "max" && type[0] == 's'),
              "unknown instruction", name);
      for (size_t i = 1; i + 1 < parts.size(); ++i) {
        if (parts[i] == "global") next.space = Space::kGlobal;
        else if (parts[i] == "shared") next.space = Space::kShared;
        else if (parts[i] == "local" || parts[i] == "param") next.space = Space::kPrivate;
        else if (parts[i] == "v2" || parts[i] == "v4") next.values = parts[i][1] - '0';
        else require(verb == "atom", "unknown instruction", name);
      }
      next.bytes = std::stoi(type.substr(1)) / 8, next.is_signed = type[0] == 's';
      if (verb == "st") std::rotate(words.begin() + 1, words.begin() + 2, words.end());
      const auto address = split(words[1 + next.values], "+");
      words[1 + next.values] = address[0];
      next.offset = address.size() > 1 ? std::stoll(address[1]) : 0;
    } else if (verb == "bra") {
      next.kind = Kind::kBranch, words.resize(1);
    } else if (name == "call.uni") {
      const std::string function = callee(words);
      next.kind = function == "__assertfail" ? Kind::kAssert : Kind::kCall;
      next.target = starts_[function], next.operands[0] = return_address(function), words.resize(1);
    } else if (name == "ret") {
      next.kind = is_kernel ? Kind::kExit : Kind::kReturn;
      next.operands[0] = return_address(function_);
    } else if (name == "bar.sync") {
      next.kind = Kind::kBarrier;
      require(words.size() == 2 && words[1] == "0", "unknown kind of barrier");
    } else if (name == "bar.warp.sync") {
      next.kind = Kind::kWarpBarrier;
    } else if (name == "shfl.sync.bfly.b32" || name == "vote.sync.any.pred") {
      next.kind = verb == "vote" ? Kind::kVote : Kind::kShuffle;
    } else {
      // All spaces but the shared one have the host's addresses, so converting one is a move.
      const bool moves = verb == "cvta" && name.find("shared") == name.npos;
      require(moves || table.contains(name), "unknown instruction", name);
      next.arithmetic = table.at(moves ? "mov.b64" : name);
    }
    for (size_t i = 1; i < words.size(); ++i) next.operands[i - 1] = operand(words[i]);
    code.push_back(next);
  }

  // "mov.b64 whole, {low, high}" or "mov.b64 {low, high}, whole". The halves are named alike.
  void decode_pair(const Instruction& next, const std::vector<std::string>& words) {
    const std::string width = words[0].substr(5), half = std::to_string(std::stoi(width) / 2);
    const auto family = [](const std::string& name) { return split(name, "0123456789")[0]; };
    if (family(words[1]) != family(words[2]))
      return decode(next, {"join.b" + width, words[1], words[2], words[3]}, false);
    decode(next, {"mov.b" + half, words[1], words[3]}, false);
    decode(next, {"shr.u" + width, words[2], words[3], half}, false);
  }

  int return_address(const std::string& function) {
    const auto [found, is_new] = names_.emplace("the return from " + function, registers);
    return registers += is_new, found->second;
  }

  std::string_view module_;
  std::string function_, callee_;  // the one being parsed, and that of its next or last call
  std::unordered_map<std::string, int> names_, starts_;
};

}  // namespace ptx
