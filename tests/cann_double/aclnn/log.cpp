#include "aclnn/log.h"

#include <cmath>

#include "aclnn/objects.h"

namespace fake {
namespace {

// JSON has no words for what is not finite. These are the ones that Python reads.
std::string json_of_real(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value < 0 ? "-Infinity" : "Infinity";
  std::string text = format("%.17g", value);
  return text.find_first_of(".e") == text.npos ? text + ".0" : text;
}

std::string json_of_integer(i64 value, bool is_truth) {
  return !is_truth ? std::to_string(value) : value ? "true" : "false";
}

std::string json_of_integers(const i64* values, size_t count, bool are_truths = false) {
  std::string text;
  for (size_t i = 0; i < count; ++i)
    text += (i ? "," : "") + json_of_integer(values[i], are_truths);
  return "[" + text + "]";
}

std::string json_of_text(const char* text) {
  if (!text) return "null";
  std::string result;
  for (; *text; ++text)
    result += isalnum(*text) ? std::string(1, *text) : format("\\u%04x", *text & 0xff);
  return '"' + result + '"';
}

std::string json_of_object(Handle handle) {
  auto object = lookup(handle);
  if (auto* tensor = dynamic_cast<Tensor*>(object.get())) {
    const View& view = tensor->view;
    return format(R"({"dtype":"%s","sizes":%s,"strides":%s,"format":"%s"})", name_of(view.type),
                  json_of_integers(view.sizes.at, view.rank()).c_str(),
                  json_of_integers(view.strides.at, view.rank()).c_str(), name_of(view.layout));
  }
  if (auto* scalar = dynamic_cast<Scalar*>(object.get())) {
    const View& view = scalar->view;
    auto value = is_float(view.type) ? json_of_real(view.number())
                                     : json_of_integer(read_integers(view)[0], view.type == kBool);
    return format(R"({"dtype":"%s","value":%s})", name_of(view.type), value.c_str());
  }
  if (auto* array = dynamic_cast<Array*>(object.get()))
    return json_of_integers(array->values.data(), array->values.size(), array->type == kBool);
  if (auto* list = dynamic_cast<ObjectList*>(object.get())) {
    std::string text;
    for (Handle member : list->members) text += (text.empty() ? "" : ",") + json_of_object(member);
    return "[" + text + "]";
  }
  return "null";
}

std::string json_of(const Logged& argument) {
  switch (argument.kind) {
    case Logged::kObject:
      return json_of_object(argument.object);
    case Logged::kText:
      return json_of_text(argument.text);
    case Logged::kReal:
      return json_of_real(argument.real);
    default:
      return json_of_integer(argument.integer, argument.kind == Logged::kTruth);
  }
}

}  // namespace

std::string describe(std::initializer_list<Logged> arguments) {
  std::string text;
  for (const Logged& argument : arguments)
    text += (text.empty() ? "" : " ") + (argument.name + ("=" + json_of(argument)));
  return text;
}

}  // namespace fake
