// The tokens of the PTX that a cubin holds.
#pragma once

#include <string>
#include <vector>

// ptxas leaves the source in any cubin that has line information, as Triton's do.
std::string ptx_in_cubin(const void* cubin);

// A cursor over words and punctuation marks. Past the end there are only semicolons.
class Tokens {
 public:
  explicit Tokens(const std::string& ptx);

  size_t position = 0;

  bool at_end() const { return position >= tokens_.size(); }
  const std::string& peek(int ahead = 0) const;
  const std::string& next();
  // Consumes the next token if it is this one.
  bool accept(const std::string& token);
  void skip_past(const std::string& token);
  std::string text_since(size_t start) const;

 private:
  std::vector<std::string> tokens_;
};
