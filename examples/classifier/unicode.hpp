// One spelling for text that Unicode can spell in several ways, such as é and e with an accent.
#pragma once

#include <string>

namespace classifier {

// Puts the text in the form NFC. A build without ICU cannot, and returns false if the text may not
// be in that form already.
[[nodiscard]] bool normalize(std::u32string& text);

}  // namespace classifier
