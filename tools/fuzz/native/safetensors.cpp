// An input is a safetensors file, or its header alone, or a shard index. The working folder is
// scratch space.

#include "model/files/safetensors.h"

#include <filesystem>
#include <string_view>

#include "harness.h"

namespace samestep::fuzz {
namespace {

namespace fs = std::filesystem;

std::string file_of(std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  return concat(std::string_view(reinterpret_cast<const char*>(&length), 8), header, data);
}

std::string bytes_of(const TensorFiles& files, const std::string& name) {
  std::string bytes(files.find(name)->byte_size(), '\0');
  files.read(name, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void require_round_trip(const TensorFiles& files) {
  std::vector<TensorInfo> tensors;
  std::vector<std::string> contents;
  for (const std::string& name : files.names()) {
    require(files.file_of(name).lexically_normal().parent_path() == "given", "shards stay inside");
    tensors.push_back(*files.find(name));
    contents.push_back(bytes_of(files, name));
  }
  const auto content = [&](size_t i) { return std::as_bytes(std::span(contents[i])); };
  write_tensor_files("copy", "model", tensors, content, /*max_shard_bytes=*/4);
  const TensorFiles copy("copy", "model");
  require(copy.names() == files.names(), "a copy has the same tensors");
  for (size_t i = 0; i < tensors.size(); ++i) {
    require(copy.find(tensors[i].name)->shape == tensors[i].shape, "a copy has the same shapes");
    require(bytes_of(copy, tensors[i].name) == contents[i], "a copy has the same bytes");
  }
}

// The shards that an index may name, and one that it may not.
void write_shards() {
  fs::create_directory("given");
  fs::create_directory("copy");
  const std::string x = R"("x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]})";
  const std::string y = R"("y":{"dtype":"U8","shape":[1],"data_offsets":[1,2]})";
  write_file("given/a", file_of("{" + x + "}", "1"));
  write_file("given/b", file_of("{" + x + "," + y + "}", "23"));
  write_file("a", file_of("{" + x + "}", "4"));
}

void try_input(char kind, std::string_view body) {
  const fs::path single = "given/model.safetensors";
  if (kind == 'I') {
    fs::remove(single);
    write_file("given/model.safetensors.index.json", body);
  } else {
    // Most changes to a header change its length, which a fuzzer would seldom mend.
    write_file(single, kind == 'H' ? file_of(body, "12345678") : std::string(body));
  }
  returns_or_refuses("given/", [] { require_round_trip(TensorFiles("given", "model")); });
}

}  // namespace
}  // namespace samestep::fuzz

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  samestep::fuzz::write_shards();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  if (size > 0) samestep::fuzz::try_input(data[0], {data + 1, size - 1});
  return 0;
}
