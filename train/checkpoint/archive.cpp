#include <algorithm>
#include <caffe2/serialize/inline_container.h>
#include <sstream>
#include <stdexcept>

#include <torch/csrc/jit/serialization/import_read.h>
#include <torch/serialize/output-archive.h>

#include <tensorcall/train/checkpoint/archive.h>
#include <tensorcall/train/files/tensor_bytes.h>

namespace tensorcall::detail {
namespace {

/// The one class that stands for all of an archive's own. Its only attribute holds their items.
const c10::StrongTypePtr& archive_class() {
  static const auto& type = *[] {
    const auto unit = std::make_shared<torch::jit::CompilationUnit>();
    const auto made = c10::ClassType::create("__torch__.Archive", unit);
    made->addAttribute("items", c10::AnyType::get());
    return new c10::StrongTypePtr(unit, made);
  }();
  return type;
}

c10::StrongTypePtr resolve_archive_type(const c10::QualifiedName& name) {
  if (name.qualifiedName().starts_with("__torch__")) {
    return archive_class();
  }
  return {archive_class().cu_, torch::jit::Unpickler::defaultTypeParser(name.qualifiedName())};
}

/// libtorch writes keys into an archive's code between quotes, and escapes nothing.
void check_archive_key(const std::string& key) {
  if (std::ranges::any_of(key, [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; })) {
    throw std::runtime_error("an optimizer's archive has the key " + quoted_name(key) +
                             ", and quotes, backslashes and control characters are not allowed");
  }
}

void fill_archive(torch::serialize::OutputArchive& archive, const c10::impl::GenericDict& items) {
  for (const auto& item : items) {
    const std::string& key = item.key().toStringRef();
    check_archive_key(key);
    if (const auto inner = archive_items(item.value())) {
      torch::serialize::OutputArchive nested(archive.compilation_unit());
      fill_archive(nested, *inner);
      archive.write(key, nested);
    } else {
      archive.write(key, item.value());
    }
  }
}

}  // namespace

c10::IValue make_archive_value(const c10::impl::GenericDict& items) {
  auto object = c10::ivalue::Object::create(archive_class(), 1);
  object->setSlot(0, items);
  return object;
}

std::optional<c10::impl::GenericDict> archive_items(const c10::IValue& value) {
  if (!value.isObject() || value.toObjectRef().type() != archive_class().type_) {
    return std::nullopt;
  }
  return value.toObjectRef().getSlot(0).toGenericDict();
}

c10::IValue archive_to_value(std::string_view bytes) try {
  std::istringstream stream{std::string(bytes)};
  caffe2::serialize::PyTorchStreamReader zip(&stream);
  const auto load_object = [](const c10::StrongTypePtr& /*type*/, const c10::IValue& state) {
    if (!state.isGenericDict()) {
      throw std::runtime_error("an optimizer's archive has an object that only code can restore");
    }
    return make_archive_value(state.toGenericDict()).toObject();
  };
  return torch::jit::readArchiveAndTensors("data", "", "", &resolve_archive_type, load_object,
                                           std::nullopt, zip);
} catch (const c10::Error& error) {
  throw std::runtime_error(std::string("an optimizer's archive cannot be read: ") +
                           error.what_without_backtrace());
}

std::string value_to_archive(const c10::IValue& value) {
  const auto items = archive_items(value);
  if (!items) {
    throw std::runtime_error("an optimizer's state is not an archive");
  }
  torch::serialize::OutputArchive archive;
  fill_archive(archive, *items);
  std::ostringstream bytes;
  archive.save_to(bytes);
  return std::move(bytes).str();
}

}  // namespace tensorcall::detail
