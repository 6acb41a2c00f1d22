#include "protocol/json_scan.h"

#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "refusal.h"

namespace encoding_server {
namespace {

using nlohmann::json;

constexpr int64_t kMostOutlineValues = 65536;

// Finds the shape of nested arrays, and refuses ragged ones.
class NestedArrays {
 public:
  [[nodiscard]] size_t depth() const { return open_lengths_.size(); }
  [[nodiscard]] const std::vector<int64_t>& shape() const { return shape_; }

  void open() {
    if (depth() > 0) ++open_lengths_.back();
    open_lengths_.push_back(0);
    if (depth() > shape_.size()) {
      require_regular(!has_elements_);
      shape_.push_back(kUnknown);
    }
  }

  void add_element() {
    require_regular(depth() == shape_.size());
    ++open_lengths_.back();
    has_elements_ = true;
  }

  void close() {
    int64_t& length = shape_[depth() - 1];
    require_regular(length == kUnknown || length == open_lengths_.back());
    length = open_lengths_.back();
    open_lengths_.pop_back();
  }

 private:
  static constexpr int64_t kUnknown = -1;

  static void require_regular(bool is_regular) {
    require(is_regular, "the nested arrays in an input's \"data\" differ in length or depth");
  }

  std::vector<int64_t> open_lengths_;
  std::vector<int64_t> shape_;
  bool has_elements_ = false;
};

// Takes the events of nlohmann's parser.
class Scanner final : public json::json_sax_t {
 public:
  Scanner(json& outline, int64_t max_nesting, ElementSink sink)
      : outline_(&outline), max_nesting_(max_nesting), sink_(std::move(sink)) {}

  bool null() override { return scalar(nullptr); }
  bool boolean(bool value) override { return scalar(value); }
  bool number_integer(int64_t value) override { return scalar(value); }
  bool number_unsigned(uint64_t value) override { return scalar(value); }
  bool number_float(double value, const std::string& /*text*/) override { return scalar(value); }
  bool string(std::string& value) override { return scalar(std::move(value)); }
  bool binary(json::binary_t& /*value*/) override { return false; }  // text has none

  bool key(std::string& name) override {
    require(!open_.back()->contains(name), "the key \"", name, "\" appears twice in one object");
    if (open_.size() == 1) is_in_inputs_ = name == "inputs";
    key_ = std::move(name);
    return true;
  }

  bool start_object(size_t /*size*/) override {
    require(!is_in_data() && !is_at_data(), kDataIsAnArray);
    check_nesting();
    open_.push_back(&add(json::object()));
    return true;
  }

  bool end_object() override {
    open_.pop_back();
    return true;
  }

  bool start_array(size_t /*size*/) override {
    check_nesting();
    if (is_in_data() || is_at_data()) {
      data_.open();
    } else {
      open_.push_back(&add(json::array()));
    }
    return true;
  }

  bool end_array() override {
    if (is_in_data()) {
      data_.close();
      if (!is_in_data()) add(std::exchange(data_, {}).shape());
    } else {
      open_.pop_back();
    }
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const json::exception& error) override {
    const std::string_view message = error.what();  // "[its identifier] its description"
    throw Refusal(Status::kBadRequest, "malformed JSON:", message.substr(message.find(']') + 1));
  }

 private:
  static constexpr std::string_view kDataIsAnArray =
      "an input's \"data\" must be an array of numbers or booleans";

  [[nodiscard]] bool is_in_data() const { return data_.depth() > 0; }

  // Whether the next value is inputs[i].data.
  [[nodiscard]] bool is_at_data() const {
    return is_in_inputs_ && open_.size() == 3 && open_[1]->is_array() && open_[2]->is_object() &&
           key_ == "data";
  }

  void check_nesting() const {
    require(std::cmp_less(open_.size() + data_.depth(), max_nesting_),
            "the JSON is nested more than ", max_nesting_, " deep (--max-nesting)");
  }

  bool scalar(json value) {
    if (is_in_data()) {
      data_.add_element();
      if (sink_) sink_(open_[1]->size() - 1, value);
    } else {
      require(!is_at_data() || value.is_null(), kDataIsAnArray);
      add(std::move(value));
    }
    return true;
  }

  json& add(json value) {
    require(++values_ <= kMostOutlineValues, Status::kTooLarge, "the JSON has more than ",
            kMostOutlineValues, " values besides its inputs' \"data\"");
    if (open_.empty()) return *outline_ = std::move(value);
    json& parent = *open_.back();
    if (parent.is_array()) return parent.emplace_back(std::move(value));
    return parent[key_] = std::move(value);
  }

  json* outline_;
  int64_t max_nesting_;
  ElementSink sink_;
  std::vector<json*> open_;  // the containers around the next value, outermost first
  std::string key_;
  bool is_in_inputs_ = false;
  NestedArrays data_;
  int64_t values_ = 0;
};

// tritonclient writes NaN and the infinities bare, as Python does. Empty if the text has none.
std::string with_non_finite_quoted(std::string_view text) {
  if (text.find("NaN") == text.find("Infinity")) return {};  // neither is there
  std::string quoted;
  size_t copied = 0;
  bool is_in_string = false;
  char previous = 0;  // that is not white space
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') is_in_string = !is_in_string;
    if (is_in_string && text[i] == '\\') ++i;
    if (is_in_string || text[i] <= ' ') continue;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if ((previous == '[' || previous == ',') && text.substr(i).starts_with(word)) {
        quoted.append(text, copied, i - copied).append("\"").append(word).append("\"");
        copied = i + word.size();
      }
    }
    previous = text[i];
  }
  return copied == 0 ? quoted : quoted.append(text, copied);
}

}  // namespace

json scan_json(std::string_view text, int64_t max_nesting, const ElementSink& sink) {
  // The parser would take it for the end of the text, and ignore all that follows.
  require(text.find('\0') == std::string_view::npos, "malformed JSON: it holds a zero byte");
  json outline;
  Scanner scanner(outline, max_nesting, sink);
  const std::string quoted = with_non_finite_quoted(text);
  json::sax_parse(quoted.empty() ? text : quoted, &scanner);
  return outline;
}

}  // namespace encoding_server
