#include "log.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <iostream>
#include <mutex>
#include <string_view>

#include "refusal.h"

namespace encoding_server {
namespace {

// O_NONBLOCK would also reach the other processes that hold the descriptor, such as the shell.
class DroppingBuffer final : public std::streambuf {
 public:
  explicit DroppingBuffer(int descriptor) : descriptor_(descriptor) {}

 protected:
  std::streamsize xsputn(const char* characters, std::streamsize count) override {
    if (captured_output != nullptr) {
      captured_output->append(characters, count);
      return count;
    }
    static std::mutex mutex;  // one for both streams, which may share a pipe
    const std::scoped_lock lock(mutex);
    if (dropped_ > 0 && write_some(concat(dropped_, " bytes of output were dropped\n")) == 0) {
      dropped_ = 0;
    }
    dropped_ += dropped_ > 0 ? count : write_some(std::string_view(characters, count));
    return count;
  }

  int_type overflow(int_type code) override {
    const char character = traits_type::to_char_type(code);
    if (code != traits_type::eof()) xsputn(&character, 1);
    return traits_type::not_eof(code);
  }

 private:
  // Returns how much is left. A pipe that is ready takes PIPE_BUF bytes without waiting.
  [[nodiscard]] size_t write_some(std::string_view text) const {
    pollfd ready{descriptor_, POLLOUT, 0};
    while (!text.empty() && poll(&ready, 1, 0) == 1) {
      const ssize_t sent = write(descriptor_, text.data(), std::min<size_t>(text.size(), PIPE_BUF));
      if (sent <= 0) break;
      text.remove_prefix(sent);
    }
    return text.size();
  }

  int descriptor_;
  size_t dropped_ = 0;
};

}  // namespace

void never_block_on_output() {
  // Never deleted, since the streams outlive every static object.
  std::cout.rdbuf(new DroppingBuffer(STDOUT_FILENO));
  std::cerr.rdbuf(new DroppingBuffer(STDERR_FILENO));
}

}  // namespace encoding_server
