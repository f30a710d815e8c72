#include "cdna/assembly.hpp"

#include <cxxabi.h>

#include <cstdlib>
#include <fstream>
#include <memory>
#include <sstream>

#include "core/scalar.hpp"
#include "rowgrad/error.hpp"

namespace rowgrad::cdna {

alignas(16) const uint32_t zeros[4] = {};

namespace {

using detail::require;

// Removes the prefix and the suffix if the text has both, and returns whether it did.
bool strip(std::string& text, std::string_view prefix, std::string_view suffix = "") {
  const size_t both = prefix.size() + suffix.size();
  if (text.size() < both || text.compare(0, prefix.size(), prefix) != 0 ||
      text.compare(text.size() - suffix.size(), suffix.size(), suffix) != 0) {
    return false;
  }
  text = text.substr(prefix.size(), text.size() - both);
  return true;
}

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

std::vector<int> numbers_in(const std::string& text) {
  std::vector<int> numbers;
  for (const char* next = text.c_str(); *next != '\0';) {
    char* end = nullptr;
    if (is_digit(*next) || *next == '-') numbers.push_back(static_cast<int>(strtol(next, &end, 0)));
    next = end != nullptr && end != next ? end : next + 1;
  }
  return numbers;
}

// Returns false for a modifier.
bool parse_operand(std::string text, Operand& operand) {
  static const std::map<std::string, Operand> named{
      {"vcc", {Operand::scalar, vcc, 2}},     {"vcc_lo", {Operand::scalar, vcc}},
      {"vcc_hi", {Operand::scalar, vcc + 1}}, {"exec", {Operand::scalar, exec, 2}},
      {"exec_lo", {Operand::scalar, exec}},   {"exec_hi", {Operand::scalar, exec + 1}},
      {"m0", {Operand::scalar, m0}},          {"off", {Operand::off}}};
  const bool negates = text.size() > 1 && !is_digit(text[1]) && strip(text, "-");
  const bool takes_magnitude = strip(text, "|", "|");
  const bool extends_sign = strip(text, "sext(", ")");
  if (named.count(text) != 0) {
    operand = named.at(text);
  } else if (text.find("5zerosE@rel32@") != std::string::npos) {
    // The program counter reads as 0, so this is the address itself.
    const auto address = reinterpret_cast<uintptr_t>(zeros);
    operand.value = text.find("@lo") != std::string::npos ? address & UINT32_MAX : address >> 32;
  } else if ((text[0] == 'v' || text[0] == 's') && (is_digit(text[1]) || text[1] == '[') &&
             text != "sc0" && text != "sc1") {
    const std::vector<int> range = numbers_in(text);
    operand = {text[0] == 'v' ? Operand::vector : Operand::scalar, static_cast<uint64_t>(range[0]),
               range.back() - range[0] + 1};
  } else if (!is_digit(text[0]) && text[0] != '-') {
    return false;
  } else if (text.find('.') != std::string::npos) {
    operand.value = detail::as_bits(std::stof(text));
  } else {
    operand.value = std::stoull(text, nullptr, 0);
  }
  operand.negates = negates;
  operand.takes_magnitude = takes_magnitude;
  operand.extends_sign = extends_sign;
  return true;
}

Instruction parse_instruction(const std::string& text, std::string& label) {
  Instruction instruction{text, ""};
  std::istringstream words(text);
  words >> instruction.name;
  for (const char* suffix : {"_e32", "_e64", "_sdwa", "_dpp"}) strip(instruction.name, "", suffix);
  for (std::string word; words >> word;) {
    strip(word, "", ",");
    if (Operand operand; word[0] == '.') {
      label = word;
    } else if (parse_operand(word, operand)) {
      instruction.operands.push_back(operand);
    } else {
      const size_t colon = std::min(word.find_first_of(":("), word.size());
      instruction.modifiers[word.substr(0, colon)] = word.substr(std::min(colon + 1, word.size()));
    }
  }
  return instruction;
}

// Leaves out the spaces, on which demanglers differ.
std::string demangled(const char* symbol) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  std::string text;
  for (const char* letter = name ? name.get() : symbol; *letter != '\0'; ++letter) {
    if (*letter != ' ') text += *letter;
  }
  return text;
}

// From the line after a kernel's label to the end of the comments on its resources.
Program parse_program(std::istream& file) {
  Program program;
  std::map<std::string, size_t> labels;
  std::vector<std::string> targets;
  for (std::string line; std::getline(file, line) && !strip(line, "; WaveLimiterHint");) {
    if (strip(line, "; Occupancy: ")) {
      program.occupancy = std::stoi(line);
    } else if (strip(line, "\t\t.amdhsa_")) {
      const size_t space = line.find(' ');
      program.directives[line.substr(0, space)] =
          static_cast<int>(strtol(&line[space], nullptr, 0));
    } else if (line.rfind(".LBB", 0) == 0) {
      labels[line.substr(0, line.find(':'))] = program.instructions.size();
    } else if (strip(line, "\t") && line[0] >= 'a' && line[0] <= 'z') {
      program.instructions.push_back(
          parse_instruction(line.substr(0, line.find(';')), targets.emplace_back()));
    }
  }
  for (size_t index = 0; index < targets.size(); ++index) {
    if (!targets[index].empty()) program.instructions[index].target = labels[targets[index]];
  }
  return program;
}

}  // namespace

std::vector<int> Instruction::numbers(std::string_view modifier) const {
  const auto found = modifiers.find(modifier);
  return found == modifiers.end() ? std::vector<int>{} : numbers_in(found->second);
}

int Instruction::number(std::string_view modifier, int absent) const {
  return has(modifier) ? numbers(modifier).at(0) : absent;
}

void Assembly::read(const std::string& path) {
  std::ifstream file(path);
  require(file.good(), "cannot read ", path);
  for (std::string line; std::getline(file, line);) {
    if (line.rfind("_ZN7rowgrad6detail3hip5entry", 0) != 0) continue;
    programs_[demangled(line.substr(0, line.find(':')).c_str())] = parse_program(file);
  }
}

const Program& Assembly::find(const std::type_info& kernel) const {
  std::string type = demangled(kernel.name() + (*kernel.name() == '*' ? 1 : 0));
  for (size_t at = 0; (at = type.find("::sim::")) != std::string::npos;) {
    type.replace(at, 7, "::hip::");
  }
  const auto found = programs_.find("voidrowgrad::detail::hip::entry<" + type + ">(" + type + ")");
  require(found != programs_.end(), "the assembly has no kernel ", type);
  return found->second;
}

}  // namespace rowgrad::cdna
