#pragma once

#include <cstdio>
#include <iostream>
#include <streambuf>
#include <string>

namespace encoding_server {

// While one exists, it takes what its own thread writes to std::cerr. AOTInductor prints an error
// there, and throws only "API call failed".
class CerrCapture {
 public:
  // Call it before any other thread can print.
  static void install() {
    static auto* const kSwitch = new Switch;  // std::cerr outlives every static object
    std::cerr.rdbuf(kSwitch);
  }

  CerrCapture() { destination() = &text_; }
  ~CerrCapture() { destination() = nullptr; }
  CerrCapture(const CerrCapture&) = delete;
  CerrCapture& operator=(const CerrCapture&) = delete;

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  static std::string*& destination() {
    thread_local std::string* text = nullptr;
    return text;
  }

  class Switch final : public std::streambuf {
   protected:
    std::streamsize xsputn(const char* characters, std::streamsize count) override {
      if (destination() == nullptr) {
        std::fwrite(characters, 1, count, stderr);
      } else {
        destination()->append(characters, count);
      }
      return count;
    }

    int_type overflow(int_type code) override {
      const char character = traits_type::to_char_type(code);
      if (code != traits_type::eof()) xsputn(&character, 1);
      return traits_type::not_eof(code);
    }
  };

  std::string text_;
};

}  // namespace encoding_server
