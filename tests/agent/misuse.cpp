// Must not compile. Each "Says:" is a text that expect_errors.cmake looks for among the errors,
// and each "Names:" one that it looks for in the notes too.
#include <mutex>

#include <tensorcall/rpc/rpc.h>

namespace rpc = tensorcall;

struct Guarded {
  int size() const;

 private:
  std::mutex mutex_;
};

struct Handle {
  std::vector<std::optional<void (*)()>> callbacks;
};

int takes_handle(Handle handle);
int takes_number(int number);
int takes_future(rpc::Future<int> future);
int takes_pointers(std::vector<int*> pointers);
int changes_argument(int& number);
Guarded* returns_pointer();
rpc::Stream<int> numbers();
constexpr rpc::Function<"named", void()> named;

void misuse(rpc::Registry& registry, const rpc::RRef<Guarded>& guarded,
            const rpc::RRef<std::string>& text) {
  // Says: a Future cannot be an argument
  rpc::rpc_sync<&takes_future>(1, rpc::Future<int>());
  // Says: a parameter's type, or one inside it, has no rpc::Codec
  rpc::rpc_sync<&takes_pointers>(1, std::vector<int*>());
  // Names: MissingCodec<void (*)()>
  rpc::rpc_sync<&takes_handle>(1, Handle());
  // Says: the result's type has no rpc::Codec
  rpc::rpc_sync<&returns_pointer>(1);
  // Says: a constructor argument's type has no rpc::Codec
  rpc::remote<Guarded>(1, &registry);
  // Says: to_here needs an rpc::Codec
  guarded.to_here_async();
  // Says: wrong number of arguments
  rpc::rpc_sync<&takes_number>(1, 2, 3);
  // Says: an argument does not fit its parameter
  rpc::rpc_sync<&takes_number>(1, "two");
  // Says: a change to a non-const reference parameter would not reach the caller
  rpc::rpc_sync<&changes_argument>(1, 2);
  // Says: call a method through an RRef
  rpc::rpc_sync<&Guarded::size>(1);
  // Says: this is not a method of the object's class
  text.rpc_sync<&Guarded::size>();
  // Says: call a stream with rpc_stream
  rpc::rpc_async<&numbers>(1);
  // Says: rpc_stream needs a function that returns a Stream
  rpc::rpc_stream<&takes_number>(1, 2);
  // Says: a Function needs add<f>(body)
  registry.add<named>();
}
