#include "ptx/tokens.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <string_view>

std::string ptx_in_cubin(const void* cubin) {
  auto bytes = static_cast<const char*>(cubin);
  auto header = static_cast<const Elf64_Ehdr*>(cubin);
  auto sections = reinterpret_cast<const Elf64_Shdr*>(bytes + header->e_shoff);
  const char* names = bytes + sections[header->e_shstrndx].sh_offset;
  for (int n = 0; n < header->e_shnum; n++) {
    if (std::string_view(names + sections[n].sh_name).starts_with(".nv_debug_ptx_txt")) {
      std::string text(bytes + sections[n].sh_offset, sections[n].sh_size);
      std::ranges::replace(text, '\0', '\n');
      return text;
    }
  }
  return "";
}

// The length of the word that starts the text, as in `ld.shared::cta.b32`.
static size_t word_length(std::string_view text) {
  size_t length = 0;
  while (length < text.size()) {
    if (text.substr(length).starts_with("::")) {
      length += 2;
    } else if (isalnum(text[length]) || strchr("_$%.", text[length])) {
      length++;
    } else {
      break;
    }
  }
  return length;
}

Tokens::Tokens(const std::string& ptx) {
  for (std::string_view rest = ptx; !rest.empty();) {
    size_t length = std::max<size_t>(word_length(rest), 1);
    // A source location ends with its line, and has no semicolon.
    if (rest.starts_with("//") || rest.substr(0, length) == ".loc") {
      length = std::min(rest.find('\n'), rest.size());
    } else if (!isspace(rest[0])) {
      tokens_.emplace_back(rest.substr(0, length));
    }
    rest.remove_prefix(length);
  }
}

const std::string& Tokens::peek(int ahead) const {
  static const std::string semicolon = ";";
  return position + ahead < tokens_.size() ? tokens_[position + ahead] : semicolon;
}

const std::string& Tokens::next() {
  position++;
  return peek(-1);
}

bool Tokens::accept(const std::string& token) {
  if (peek() != token) return false;
  position++;
  return true;
}

void Tokens::skip_past(const std::string& token) {
  while (!at_end() && next() != token) continue;
}

std::string Tokens::text_since(size_t start) const {
  std::string text;
  for (size_t n = start; n < position && text.size() < 160; n++) text += tokens_[n] + " ";
  return text;
}
