#include "ptx/decoder.h"

#include <cstring>
#include <utility>

#include "ptx/opcodes.h"
#include "ptx/tokens.h"

namespace {

class Decoder {
 public:
  Decoder(const std::string& ptx, Kernel& kernel) : tokens_(ptx), kernel_(kernel) {}

  void decode() {
    size_t entry = module();
    if (!entry) return;
    tokens_.position = entry;
    signature();
    block();
    kernel_.code.push_back({.flow = Instruction::EXIT});
    for (auto& branch : branches_) {
      for (auto& name : branch.labels) {
        kernel_.code[branch.at].targets.push_back(*lookup(branch.scope, &Scope::labels, name));
      }
    }
  }

 private:
  // What a name stands for: a register, or the constant that is a variable's address.
  struct Symbol {
    int slot;
    bool wide;
    bool is_local = false;
  };
  struct Scope {
    const Scope* parent;
    std::map<std::string, Symbol> symbols;
    std::map<std::string, int> labels;
  };
  struct Declaration {
    std::string name;
    int element_bytes = 1, bytes, alignment = 1;
  };
  struct Branch {
    size_t at;
    const Scope* scope;
    std::vector<std::string> labels;
  };

  // The label that follows an inlined call. No label in PTX has this name.
  static constexpr const char* AFTER_CALL = "after call";

  Tokens tokens_;
  Kernel& kernel_;
  std::deque<Scope> scopes_{1};
  Scope* scope_ = &scopes_[0];
  int call_depth_ = 0;
  std::map<std::string, size_t> functions_;  // the position of each one's header
  std::map<std::string, std::vector<std::string>> jump_tables_;
  std::vector<Branch> branches_;

  template <class T>
  static const T* lookup(const Scope* scope, std::map<std::string, T> Scope::* table,
                         const std::string& name) {
    for (; scope; scope = scope->parent) {
      auto found = (scope->*table).find(name);
      if (found != (scope->*table).end()) return &found->second;
    }
    return nullptr;
  }

  Symbol new_register(bool wide) {
    return {std::exchange(kernel_.slots, kernel_.slots + 1 + wide), wide};
  }

  Symbol constant(u64 value) {
    auto [entry, is_new] = kernel_.constant_slots.emplace(value, 0);
    if (is_new) entry->second = new_register(true).slot;
    return {entry->second, true};
  }

  // Declarations

  // Reads what lies outside functions, and returns the position of the kernel's parameters.
  size_t module() {
    size_t entry = 0;
    for (int depth = 0; !tokens_.at_end();) {
      const std::string& token = tokens_.next();
      depth += (token == "{") - (token == "}");
      if (depth) continue;
      if (token == ".global" || token == ".const") {
        global_variable();
      } else if (token == ".shared") {
        scope_->symbols[declaration().name] = constant(SHARED_BASE);
      } else if (token == ".entry") {
        if (tokens_.next() == kernel_.name) entry = tokens_.position;
        parameter_list();
      } else if (token == ".func") {
        size_t header = tokens_.position;
        parameter_list();
        const std::string& name = tokens_.next();
        parameter_list();
        if (tokens_.peek() == "{") functions_[name] = header;
      }
    }
    return entry;
  }

  Declaration declaration() {
    Declaration result;
    bool is_pointer = false;
    while (tokens_.peek().starts_with('.')) {
      std::string word = tokens_.next().substr(1);
      if (word == "ptr") {
        is_pointer = true;
      } else if (word == "align") {
        int alignment = number();
        if (!is_pointer) result.alignment = alignment;  // otherwise it is the pointee's
      } else if (auto type = parse_type(word)) {
        result.element_bytes = type->bits / 8;
      }
    }
    result.name = tokens_.next();
    result.bytes = result.element_bytes;
    result.alignment = std::max(result.alignment, result.element_bytes);
    if (tokens_.accept("[") && !tokens_.accept("]")) {
      result.bytes *= number();
      tokens_.skip_past("]");
    }
    return result;
  }

  std::vector<Declaration> parameter_list() {
    std::vector<Declaration> parameters;
    if (!tokens_.accept("(")) return parameters;
    while (!tokens_.accept(")")) {
      if (!tokens_.accept(",")) parameters.push_back(declaration());
    }
    return parameters;
  }

  void global_variable() {
    auto variable = declaration();
    u8* data = kernel_.globals.emplace_back(variable.bytes).data();
    scope_->symbols[variable.name] = constant(reinterpret_cast<u64>(data));
    if (!tokens_.accept("=")) return;
    tokens_.accept("{");
    do {
      u64 value = number();
      memcpy(data, &value, variable.element_bytes);
      data += variable.element_bytes;
    } while (tokens_.next() == ",");
  }

  // Returns the offset of a variable that is placed after `used` bytes.
  static int place(const Declaration& variable, int& used) {
    int offset = (used + variable.alignment - 1) / variable.alignment * variable.alignment;
    used = offset + variable.bytes;
    return offset;
  }

  void local_variable() {
    auto variable = declaration();
    int slot = constant(place(variable, kernel_.local_bytes)).slot;
    scope_->symbols[variable.name] = {slot, true, true};
  }

  void registers() {
    bool wide = false;
    while (tokens_.peek().starts_with('.')) wide = tokens_.next().ends_with("64");
    do {
      const std::string& name = tokens_.next();
      if (tokens_.accept("<")) {
        for (int n = 0, count = number(); n < count; n++) {
          scope_->symbols[name + std::to_string(n)] = new_register(wide);
        }
        tokens_.skip_past(">");
      } else {
        scope_->symbols[name] = new_register(wide);
      }
    } while (tokens_.next() == ",");
  }

  void signature() {
    for (auto& parameter : parameter_list()) {
      Symbol address = scope_->symbols[parameter.name] = new_register(true);
      int offset = place(parameter, kernel_.parameter_bytes);
      kernel_.parameters.push_back({offset, parameter.bytes, address.slot});
    }
    while (tokens_.peek() != "{") {
      if (tokens_.next() == ".reqntid") kernel_.required_threads = number();
    }
  }

  // Statements

  void block() {
    Scope* outer = std::exchange(scope_, &scopes_.emplace_back(scope_));
    tokens_.skip_past("{");
    while (!tokens_.accept("}") && !tokens_.at_end()) statement();
    scope_ = outer;
  }

  void statement() {
    const std::string& token = tokens_.peek();
    if (token == "{") {
      block();
    } else if (tokens_.peek(1) == ":") {
      label();
    } else if (token.starts_with(".reg")) {
      registers();
    } else if (token == ".local" || token == ".param") {  // a call's arguments are local too
      local_variable();
    } else if (token.starts_with('.') || token == ";") {
      tokens_.skip_past(";");
    } else {
      instruction();
    }
  }

  void label() {
    const std::string& name = tokens_.next();
    tokens_.skip_past(":");
    scope_->labels[name] = kernel_.code.size();
    if (tokens_.accept(".branchtargets")) jump_tables_[name] = names_until(";");
  }

  std::vector<std::string> names_until(const std::string& end) {
    std::vector<std::string> names;
    while (!tokens_.accept(end)) {
      const std::string& token = tokens_.next();
      if (token != "," && token != "(" && token != ")") names.push_back(token);
    }
    return names;
  }

  void instruction() {
    Instruction result;
    size_t start = tokens_.position;
    if (tokens_.accept("@")) {
      result.guard_negated = tokens_.accept("!");
      result.guard = symbol().slot;
    }
    std::string opcode = parse_opcode(tokens_.next(), result);
    if (opcode == "call") {
      if (inline_call(result.guard >= 0)) return;
    } else if (opcode == "bra") {
      branch(result, names_until(";"));
    } else if (opcode == "brx") {
      result.operands.push_back(operand(result));
      branch(result, jump_tables_.at(names_until(";").at(0)));
    } else if (opcode == "ret" && call_depth_) {
      branch(result, {AFTER_CALL});
    } else if (opcode == "ret" || opcode == "exit") {
      result.flow = Instruction::EXIT;
    } else {
      while (!tokens_.accept(";")) {
        if (!tokens_.accept(",")) result.operands.push_back(operand(result));
      }
    }
    result.text = tokens_.text_since(start);
    kernel_.code.push_back(std::move(result));
  }

  void branch(Instruction& instruction, std::vector<std::string> labels) {
    instruction.flow = Instruction::BRANCH;
    branches_.push_back({kernel_.code.size(), scope_, std::move(labels)});
  }

  // Reads `(result), function, (arguments);`, and decodes the function's body in its place.
  // Returns false for a call that is not simulated: a guarded one, or one of `vprintf`, say.
  bool inline_call(bool is_guarded) {
    auto actuals = names_until(";");
    auto name =
        std::ranges::find_if(actuals, [&](auto& each) { return functions_.contains(each); });
    if (is_guarded || name == actuals.end()) return false;
    size_t resume = std::exchange(tokens_.position, functions_[*name]);
    actuals.erase(name);

    auto formals = parameter_list();
    tokens_.next();
    for (auto& parameter : parameter_list()) formals.push_back(parameter);
    Scope* caller = std::exchange(scope_, &scopes_.emplace_back(&scopes_[0]));
    for (size_t n = 0; n < formals.size(); n++) {
      scope_->symbols[formals[n].name] = *lookup(caller, &Scope::symbols, actuals.at(n));
    }
    call_depth_++;
    block();
    call_depth_--;
    scope_->labels[AFTER_CALL] = kernel_.code.size();
    scope_ = caller;
    tokens_.position = resume;
    return true;
  }

  // Operands

  u64 number() {
    bool negative = tokens_.accept("-");
    const std::string& text = tokens_.next();
    bool is_float = text.size() > 2 && strchr("fFdD", text[1]);  // its bits, as in 0f3F800000
    u64 value = is_float ? stoull(text.substr(2), nullptr, 16) : stoull(text, nullptr, 0);
    return negative ? -value : value;
  }

  Symbol symbol() {
    if (tokens_.peek() == "-" || isdigit(tokens_.peek()[0])) return constant(number());
    const std::string& name = tokens_.next();
    if (auto found = lookup(scope_, &Scope::symbols, name)) return *found;
    if (name == "_") return {DISCARD, false};
    auto [entry, is_new] = kernel_.special_slots.emplace(name, 0);
    if (is_new) entry->second = new_register(false).slot;
    return {entry->second, false};
  }

  Operand operand(Instruction& instruction) {
    Operand result;
    for (int depth = 0; depth || (tokens_.peek() != "," && tokens_.peek() != ";");) {
      if (tokens_.accept("{") || tokens_.accept("[")) {
        depth++;
      } else if (tokens_.accept("}") || tokens_.accept("]")) {
        depth--;
      } else if (tokens_.accept("!")) {
        result.negated = true;
      } else if (tokens_.accept("+")) {
        result.offset = number();
      } else if (!tokens_.accept(",") && !tokens_.accept("|")) {
        Symbol part = symbol();
        result.slots.push_back(part.slot);
        result.wide |= part.wide;
        if (part.is_local && instruction.has("param"))
          instruction.modifiers.set(Modifier("local").bit);
      }
    }
    return result;
  }
};

}  // namespace

Kernel* decode_kernel(const std::string& ptx, const std::string& name) {
  auto kernel = new Kernel{name};
  Decoder(ptx, *kernel).decode();
  return kernel;
}
