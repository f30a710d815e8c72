// Labelled texts: from a user's files, from WordNet, or generated.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace classifier {

struct Example {
  std::vector<int> labels;      // empty for a test example whose labels training never saw
  std::vector<uint64_t> words;  // hashed
};

struct Corpus {
  int classes = 0;
  std::vector<Example> train;
  std::vector<Example> test;
};

// In fastText's format: an example a line, with one or more words of the form __label__NAME.
// Or the same as CSV, with the labels in columns of their own.
Corpus read_fasttext(const std::string& train_path, const std::string& test_path);

bool has_wordnet(const std::string& folder);
// Reads each gloss, and labels it with its category. Every tenth is held out.
Corpus read_wordnet(const std::string& folder);

// Each class favours words of its own among words that all share.
Corpus generate_corpus();

}  // namespace classifier
