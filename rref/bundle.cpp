#include <tensorcall/rref/bundle.h>
#include <tensorcall/rref/references.h>
#include <tensorcall/wire/exclusive.h>

namespace tensorcall {

detail::Bundle detail::make_bundle(c10::function_ref<void(Writer&)> write, size_t first_reference,
                                   const Limits& limits) {
  Bundle bundle;
  Writer out(limits);
  const Writer::Collector collect = [&](const at::Tensor& tensor) {
    const bool may_dangle = tensor.defined() && tensor.has_storage() && tensor.is_cpu() &&
                            !owns_its_memory(tensor.storage());
    bundle.tensors.push_back(may_dangle ? tensor.clone() : tensor);
  };
  out.only_collect(collect);
  if (first_reference != 0) {
    out.attachments().find_or_add<RefAttachment>().handles.resize(first_reference);
  }
  write(out);
  if (auto* references = out.attachments().find<RefAttachment>()) {
    bundle.references = std::move(references->handles);
  }
  bundle.body = std::move(out).take().body;
  return bundle;
}

detail::Bundle detail::join_bundles(std::vector<Bundle> bundles) {
  Bundle all;
  for (Bundle& bundle : bundles) {
    all.body += bundle.body;
    std::ranges::move(bundle.tensors, std::back_inserter(all.tensors));
    all.references.resize(std::max(all.references.size(), bundle.references.size()));
    for (size_t i = 0; i < bundle.references.size(); ++i) {
      if (bundle.references[i]) {
        all.references[i] = std::move(bundle.references[i]);
      }
    }
  }
  return all;
}

Reader detail::open_bundle(Bundle bundle, const Limits& limits, Fence fence) {
  Reader in(Message{.header = {}, .body = std::move(bundle.body), .fence = std::move(fence)},
            limits);
  if (!bundle.references.empty()) {
    in.attachments().find_or_add<RefAttachment>().handles = std::move(bundle.references);
  }
  in.supply(std::move(bundle.tensors));
  return in;
}

void detail::write_bundle(Writer& out, const Bundle& bundle) {
  out.write(bundle.body);
  out.write(bundle.tensors);
  out.write_size(bundle.references.size());
  for (const RefHandlePtr& handle : bundle.references) {
    write_ref(out, handle);
  }
}

void Codec<detail::Bundle>::encode(Writer& out, const detail::Bundle& bundle) {
  out.send_unmapped_to_cpu();
  detail::write_bundle(out, bundle);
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
