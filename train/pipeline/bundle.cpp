#include <tensorcall/rref/references.h>
#include <tensorcall/train/pipeline/bundle.h>

namespace tensorcall {

detail::Bundle detail::make_bundle(c10::function_ref<void(Writer&)> write, size_t first_reference) {
  Bundle bundle;
  Writer out;
  const Writer::Collector collect = [&](const at::Tensor& t) { bundle.tensors.push_back(t); };
  out.only_collect(collect);
  auto& references = out.attachments().find_or_add<RefAttachment>().handles;
  references.resize(first_reference);
  write(out);
  bundle.references = std::move(references);
  bundle.body = std::move(out).take().body;
  return bundle;
}

detail::Outcome detail::read_bundles(std::vector<Bundle> bundles,
                                     c10::function_ref<Outcome(Reader&)> read) {
  Message message;
  std::vector<at::Tensor> tensors;
  std::vector<RefHandlePtr> references;
  for (Bundle& bundle : bundles) {
    message.body += bundle.body;
    std::ranges::move(bundle.tensors, std::back_inserter(tensors));
    references.resize(std::max(references.size(), bundle.references.size()));
    for (size_t i = 0; i < bundle.references.size(); ++i) {
      if (bundle.references[i]) {
        references[i] = std::move(bundle.references[i]);
      }
    }
  }
  Reader in(std::move(message));
  in.attachments().find_or_add<RefAttachment>().handles = std::move(references);
  const Reader::Supplier supply = [&, next = size_t{0}]() mutable {
    return std::move(tensors.at(next++));
  };
  in.supply(supply);
  return read(in);
}

void Codec<detail::Bundle>::encode(Writer& out, const detail::Bundle& bundle) {
  out.send_unmapped_to_cpu();
  out.write(bundle.body);
  out.write(bundle.tensors);
  out.write_size(bundle.references.size());
  for (const detail::RefHandlePtr& handle : bundle.references) {
    detail::write_ref(out, handle);
  }
}

detail::Bundle Codec<detail::Bundle>::decode(Reader& in) {
  detail::Bundle bundle{in.read<std::string>(), in.read<std::vector<at::Tensor>>(), {}};
  bundle.references.resize(in.read_count());
  for (detail::RefHandlePtr& handle : bundle.references) {
    handle = detail::read_ref(in);
  }
  return bundle;
}

}  // namespace tensorcall
