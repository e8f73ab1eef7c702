#include "ptx/opcodes.h"

#include <set>

#include "gpu/handlers.h"

std::optional<Type> parse_type(const std::string& word) {
  static const std::map<std::string, Type> types = [] {
    std::map<std::string, Type> named = {
        {"pred", {Type::UNSIGNED, 32}}, {"bf16", {Type::BFLOAT, 16}}, {"tf32", {Type::TF32, 32}},
        {"e4m3", {Type::E4M3, 8}},      {"e5m2", {Type::E5M2, 8}},
    };
    for (int bits : {8, 16, 32, 64}) {
      std::string width = std::to_string(bits);
      named["b" + width] = named["u" + width] = {Type::UNSIGNED, bits};
      named["s" + width] = {Type::SIGNED, bits};
      named["f" + width] = {Type::FLOAT, bits};
    }
    for (auto [name, type] : std::map(named)) named[name + "x2"] = {type.kind, type.bits, 2};
    return named;
  }();
  auto found = types.find(word);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

static int parse_comparison(const std::string& word) {
  static const std::map<std::string, int> ordered = {
      {"eq", EQUAL},
      {"ne", LESS | GREATER},
      {"lt", LESS},
      {"lo", LESS},
      {"le", LESS | EQUAL},
      {"ls", LESS | EQUAL},
      {"gt", GREATER},
      {"hi", GREATER},
      {"ge", GREATER | EQUAL},
      {"hs", GREATER | EQUAL},
      {"num", LESS | EQUAL | GREATER},
      {"nan", UNORDERED},
  };
  return word.ends_with('u') ? ordered.at(word.substr(0, 2)) | UNORDERED : ordered.at(word);
}

static std::vector<std::string> split_at_dots(const std::string& dotted) {
  std::vector<std::string> words(1);
  for (char letter : dotted) {
    if (letter == '.') {
      words.emplace_back();
    } else {
      words.back() += letter;
    }
  }
  return words;
}

static Handler find_handler(const std::string& opcode,
                            std::initializer_list<const Handlers*> tables) {
  for (auto table : tables) {
    if (table->contains(opcode)) return table->at(opcode);
  }
  return nullptr;
}

std::string parse_opcode(const std::string& dotted, Instruction& instruction) {
  auto words = split_at_dots(dotted);
  const std::string opcode = words[0];
  bool knows_every_word = true;
  for (size_t n = 1; n < words.size(); n++) {
    std::string word = words[n].substr(0, words[n].find("::"));
    auto modifier = std::ranges::find(MODIFIERS, word);
    if (n == 1 && (opcode == "setp" || opcode == "set")) {
      instruction.comparison = parse_comparison(word);
    } else if (auto type = parse_type(word)) {
      instruction.types.push_back(*type);
    } else if (modifier != std::end(MODIFIERS)) {
      instruction.modifiers.set(modifier - MODIFIERS);
    } else {
      knows_every_word = false;
    }
  }

  // Elsewhere an unknown word is a hint. In arithmetic it would change the result.
  if (knows_every_word && !instruction.types.empty()) {
    auto& numbers = instruction.types[0].is_float() ? FLOAT_HANDLERS : INTEGER_HANDLERS;
    instruction.handler =
        find_handler(opcode, {&numbers, &CONVERSION_HANDLERS, &COMPARISON_HANDLERS});
  }
  if (!instruction.handler) {
    instruction.handler = find_handler(opcode, {&MEMORY_HANDLERS, &COPY_HANDLERS, &BARRIER_HANDLERS,
                                                &LANE_HANDLERS, &TENSOR_CORE_HANDLERS});
  }

  static const std::set<std::string> collective = {
      "bar", "barrier", "elect", "ldmatrix", "mma", "redux", "shfl", "stmatrix", "vote", "wgmma"};
  // `bar.warp.sync` may name a part of the warp.
  instruction.needs_whole_warp =
      collective.contains(opcode) && !instruction.has("warp") && !instruction.has("fence");
  return opcode;
}
