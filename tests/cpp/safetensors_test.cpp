#include "model/files/safetensors.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "core/error.h"
#include "dice.h"
#include "temp_folder.h"
#include "throws_saying.h"
#include "typo.h"

namespace samestep {
namespace {

namespace fs = std::filesystem;
using TensorNames = std::vector<std::string>;

std::string file_with(const std::string& header, const std::string& data = "") {
  std::string length(8, '\0');
  for (size_t i = 0; i < 8; ++i) length[i] = static_cast<char>(header.size() >> (8 * i));
  return length + header + data;
}

std::string tensor(const std::string& name, const std::string& dtype, const std::string& shape,
                   const std::string& offsets) {
  return concat('"', name, R"(":{"dtype":")", dtype, R"(","shape":)", shape, R"(,"data_offsets":)",
                offsets, '}');
}

std::string one_byte_file(const std::string& name, const std::string& data) {
  return file_with("{" + tensor(name, "U8", "[1]", "[0,1]") + "}", data);
}

std::string stored_bytes(const TensorFiles& files, const std::string& name) {
  std::string bytes(files.find(name)->byte_size(), '\0');
  files.read(name, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

class Safetensors : public testing::Test {
 protected:
  // Tensor i is filled with the letter 'a' + i.
  void write(int64_t max_shard_bytes) const {
    std::string buffer;
    size_t calls = 0;
    const auto bytes_of = [&](size_t i) {
      EXPECT_EQ(i, calls++);
      buffer.assign(tensors[i].byte_size(), static_cast<char>('a' + i));
      return std::as_bytes(std::span(buffer));
    };
    write_tensor_files(folder.path(), "model", tensors, bytes_of, max_shard_bytes);
  }

  TensorFiles open() const { return {folder.path(), "model"}; }

  void expect_all_tensors() const {
    const TensorFiles files = open();
    ASSERT_EQ(files.names(), (TensorNames{"bias", "empty", "scalar", "weight"}));
    char letter = 'a';
    for (const TensorInfo& written : tensors) {
      EXPECT_EQ(files.find(written.name)->dtype, written.dtype);
      EXPECT_EQ(files.find(written.name)->shape, written.shape);
      EXPECT_EQ(stored_bytes(files, written.name), std::string(written.byte_size(), letter++));
    }
  }

  testing::AssertionResult refuses(std::string_view file, std::string_view reason) const {
    return throws_saying<InputError>({file, reason}, [&] { open(); });
  }

  testing::AssertionResult refuses_file(const std::string& bytes, std::string_view reason) const {
    write_file(single, bytes);
    return refuses(single.string(), reason);
  }

  // With 8 bytes of data.
  testing::AssertionResult refuses_tensors(const std::string& members,
                                           std::string_view reason) const {
    return refuses_file(file_with("{" + members + "}", "12345678"), reason);
  }

  TempFolder folder;
  fs::path single = folder / "model.safetensors";
  fs::path index = folder / "model.safetensors.index.json";
  std::vector<TensorInfo> tensors{{"weight", "F32", {3, 4}},
                                  {"bias", "BF16", {3}},
                                  {"empty", "F16", {0, 2}},
                                  {"scalar", "I64", {}}};
};

TEST_F(Safetensors, WritesTheFormatToTheByte) {
  tensors = {{"x", "BF16", {2}}};
  write(kMaxShardBytes);
  const std::string header = R"({"__metadata__":{"format":"pt"},)"
                             R"("x":{"data_offsets":[0,4],"dtype":"BF16","shape":[2]}}  )";
  EXPECT_EQ(read_file(single), file_with(header, "aaaa"));
}

TEST_F(Safetensors, OneFileRoundTrips) {
  write(62);
  expect_all_tensors();
  EXPECT_FALSE(fs::exists(index));
  EXPECT_EQ((fs::file_size(single) - 62) % 8, 0);
  EXPECT_EQ(open().find("absent"), nullptr);
  EXPECT_TRUE(
      throws_saying<InputError>({single.string(), "absent"}, [&] { open().file_of("absent"); }));
  EXPECT_THROW(open().read("bias", {}), InputError);
}

TEST_F(Safetensors, ShardsRoundTripAndReplaceAnEarlierSave) {
  write(kMaxShardBytes);
  write(16);
  expect_all_tensors();
  EXPECT_EQ(open().file_of("weight"), folder / "model-00001-of-00002.safetensors");
  EXPECT_EQ(open().file_of("scalar"), folder / "model-00002-of-00002.safetensors");
  EXPECT_EQ(read_json(index)["metadata"]["total_size"], 62);
}

TEST_F(Safetensors, TheWriterRefusesWhatCouldNotBeRead) {
  const auto no_bytes = [](size_t) { return std::span<const std::byte>(); };
  EXPECT_THROW(write_tensor_files(folder.path(), "model", tensors, no_bytes), RunError);
  tensors[1].name = "weight";
  EXPECT_THROW(write(16), RunError);
}

TEST_F(Safetensors, FollowsLinksAsInTheHubCache) {
  const TempFolder blobs;
  write(16);
  for (const auto& entry :
       std::vector<fs::directory_entry>(fs::directory_iterator(folder.path()), {})) {
    fs::rename(entry.path(), blobs.path() / entry.path().filename());
    fs::create_symlink(blobs.path() / entry.path().filename(), entry.path());
  }
  expect_all_tensors();
  fs::remove(blobs / "model-00002-of-00002.safetensors");
  EXPECT_TRUE(refuses("model-00002-of-00002.safetensors", "No such file"));
}

TEST_F(Safetensors, RefusesWhatIsNotTheFormat) {
  EXPECT_TRUE(refuses(folder.path().string(), "neither model.safetensors nor"));
  fs::create_directory(single);
  EXPECT_TRUE(refuses(single.string(), "not a file"));
  fs::remove(single);
  EXPECT_TRUE(refuses_file("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"));
  EXPECT_TRUE(refuses_file("<!DOCTYPE html><html>", "not a safetensors file"));
  EXPECT_TRUE(refuses_file(std::string(8, '\xff'), "not a safetensors file"));
  EXPECT_TRUE(refuses_file(file_with("{\n\"a\": \xff}"), "line 2, column 6"));
  EXPECT_TRUE(refuses_file(file_with("[]"), "not a JSON object"));
  EXPECT_TRUE(refuses_file(file_with(std::string(100'000, '[')), "levels deep"));
}

TEST_F(Safetensors, BracketsInANameAreNotNesting) {
  const std::string brackets(200, '[');
  write_file(single, one_byte_file("\\\"" + brackets, "x"));
  EXPECT_EQ(open().names(), TensorNames{'"' + brackets});
}

TEST_F(Safetensors, RefusesEveryTruncation) {
  write(kMaxShardBytes);
  const std::string whole = read_file(single);
  for (size_t size = 0; size < whole.size(); ++size) {
    ASSERT_TRUE(refuses_file(whole.substr(0, size), "is truncated")) << size;
  }
  EXPECT_TRUE(refuses_file(whole + "x", "is too long"));
}

TEST_F(Safetensors, RefusesImpossibleTensors) {
  EXPECT_TRUE(refuses_tensors(R"("x":3)", "x has no dtype"));
  EXPECT_TRUE(refuses_tensors(R"("x":{"dtype":"U8"})", "as its shape"));
  EXPECT_TRUE(refuses_tensors(tensor("x", "F7", "[2]", "[0,8]"), "dtype F7"));
  EXPECT_TRUE(refuses_tensors(tensor("x", "F32", "[-1,-2]", "[0,8]"), "as its shape"));
  EXPECT_TRUE(refuses_tensors(tensor("x", "F32", "[2.0]", "[0,8]"), "as its shape"));
  EXPECT_TRUE(refuses_tensors(tensor("x", "F32", "[3]", "[0,8]"), "needs 12 bytes"));
  EXPECT_TRUE(refuses_tensors(tensor("x", "F32", "[2]", "[8]"), "data_offsets are [8]"));
  EXPECT_TRUE(
      refuses_tensors(tensor("x", "U8", "[0]", "[0,18446744073709551615]"), "data_offsets"));
  // Its size wraps around to 8 bytes.
  EXPECT_TRUE(refuses_tensors(tensor("x", "F32", "[4611686018427387906]", "[0,8]"), "impossible"));
  EXPECT_TRUE(refuses_tensors(tensor("x", "F32", "[1]", "[4,8]"), "x follows a gap"));
  EXPECT_TRUE(refuses_tensors(
      tensor("x", "F32", "[2]", "[0,8]") + "," + tensor("y", "F32", "[1]", "[4,8]"), "y overlaps"));
}

TEST_F(Safetensors, NamesAndShapesHaveLimits) {
  std::string ones = "[8";
  for (int i = 1; i < 32; ++i) ones += ",1";
  const std::string longest(512, 'n');
  write_file(single, file_with("{" + tensor(longest, "U8", ones + "]", "[0,8]") + "}", "12345678"));
  EXPECT_EQ(stored_bytes(open(), longest), "12345678");
  EXPECT_TRUE(refuses_tensors(tensor("x", "U8", ones + ",1]", "[0,8]"), "more than 32 numbers"));
  EXPECT_TRUE(refuses_tensors(tensor(longest + "n", "U8", "[8]", "[0,8]"), "more than 512 bytes"));
  EXPECT_TRUE(refuses_tensors(tensor("x", longest + "n", "[8]", "[0,8]"), "more than 512 bytes"));
  EXPECT_TRUE(refuses_tensors(tensor("a\\u001b", "U8", "[8]", "[0,8]"), R"("a\u001b" is not a)"));
}

// The files are sparse, and are refused by their sizes.
TEST_F(Safetensors, AHeaderOrAnIndexPastTheLimitIsNotRead) {
  constexpr uint64_t kOver = 100'000'001;
  write_file(index, "{");
  fs::resize_file(index, kOver);
  EXPECT_TRUE(refuses(index.string(), "the limit is 100000000"));
  FileWriter(single).write(std::as_bytes(std::span(&kOver, 1)));
  fs::resize_file(single, 8 + kOver);
  EXPECT_TRUE(refuses(single.string(), "the limit is 100000000"));
}

TEST_F(Safetensors, APartOfATensorStaysInsideIt) {
  write(kMaxShardBytes);
  std::string part(4, ' ');
  const auto read_from = [&](int64_t first) {
    open().read("bias", first, std::as_writable_bytes(std::span(part)));
  };
  read_from(2);
  EXPECT_EQ(part, "bbbb");
  EXPECT_THROW(read_from(3), InputError);
  EXPECT_THROW(read_from(-1), InputError);
}

TEST_F(Safetensors, AChangedHeaderIsRefusedOrStillAccountsForEveryByte) {
  write(kMaxShardBytes);
  const std::string whole = read_file(single);
  Dice dice(0);
  int64_t accepted = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    const std::string bytes = with_typo(whole, std::ssize(whole) - 62, dice);
    write_file(single, bytes);
    try {
      const TensorFiles files = open();
      size_t total = 0;
      for (const std::string& name : files.names()) total += stored_bytes(files, name).size();
      EXPECT_EQ(total, 62) << bytes;
      ++accepted;
    } catch (const InputError& error) {
      EXPECT_TRUE(std::string_view(error.what()).find(single.string()) != std::string::npos);
    }
  }
  EXPECT_GT(accepted, 0);
}

TEST_F(Safetensors, AShardThatExistsOutsideTheFolderIsNotOpened) {
  const TempFolder outside;
  write_file(outside / "a", one_byte_file("x", "1"));
  for (const fs::path& shard : {outside / "a", fs::relative(outside / "a", folder.path())}) {
    ASSERT_TRUE(fs::exists(folder.path() / shard));
    write_file(index, concat(R"({"weight_map":{"x":)", shard, "}}"));
    EXPECT_TRUE(refuses(index.string(), "inside its folder")) << shard;
  }
}

TEST_F(Safetensors, RefusesABadIndex) {
  write_file(folder / "a", one_byte_file("x", "1"));
  const auto refuses_map = [&](const std::string& map, std::string_view reason) {
    write_file(index, R"({"weight_map":)" + map + "}");
    return refuses(index.filename().string(), reason);
  };
  EXPECT_TRUE(refuses_map("{", "not valid JSON"));
  EXPECT_TRUE(refuses_map("[]", "no weight_map"));
  EXPECT_TRUE(refuses_map(R"({"x":"a","y":"b"})", "b is missing"));
  EXPECT_TRUE(refuses_map(R"({"x":"a","y":"a"})", "a lacks tensor y"));
  for (const std::string shard : {R"("../a")", R"("b/../../a")", R"("/a")", R"("")", "7"}) {
    EXPECT_TRUE(refuses_map(R"({"x":)" + shard + "}", "inside its folder")) << shard;
  }
}

TEST_F(Safetensors, TheIndexDecidesBetweenCopies) {
  const std::string pair =
      tensor("x", "U8", "[1]", "[0,1]") + "," + tensor("y", "U8", "[1]", "[1,2]");
  write_file(folder / "a", file_with("{" + pair + "}", "12"));
  write_file(folder / "b", one_byte_file("y", "3"));
  write_file(index, R"({"weight_map":{"x":"a","y":"b"}})");
  EXPECT_EQ(stored_bytes(open(), "y"), "3");
}

TEST_F(Safetensors, AFileThatShrinksAfterOpeningIsAnError) {
  write(kMaxShardBytes);
  const TensorFiles files = open();
  fs::resize_file(single, fs::file_size(single) - 1);
  EXPECT_TRUE(throws_saying<InputError>({single.string()}, [&] { stored_bytes(files, "scalar"); }));
}

}  // namespace
}  // namespace samestep
