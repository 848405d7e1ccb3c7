#include <gtest/gtest.h>

#include <cmath>

#include "core/files.h"
#include "dice.h"
#include "moe/expert_trial.h"
#include "moe/tile_search.h"
#include "ops/backends.h"
#include "ops/cpu/backend.h"
#include "ops/tuning/look_up.h"
#include "temp_folder.h"
#include "throws_saying.h"
#include "tiny_model.h"
#include "typo.h"

namespace samestep {
namespace {

constexpr ExpertShape kShape{8, 40, 24, {2}};

TileTable table_of(std::initializer_list<int64_t> batch_sizes) {
  TileTable table;
  for (const int64_t tokens : batch_sizes) table.push_back({tokens, {.rows = tokens}});
  return table;
}

TEST(ConfigName, FollowsVllmsRules) {
  EXPECT_EQ(device_in_file_name("NVIDIA A100-SXM4-80GB"), "NVIDIA_A100-SXM4-80GB");
  EXPECT_EQ(device_in_file_name("Xeon(R)  CPU \t/ 2.0GHz"), "Xeon(R)_CPU_2.0GHz");
  EXPECT_EQ(device_in_file_name("NVIDIA H200 NVL"), "NVIDIA_H200");
  EXPECT_EQ(device_in_file_name("NVIDIA GH200 480GB"), "NVIDIA_GH200_480GB");
  const auto name = [](WeightFormat format) {
    ConfigName made = ConfigName::of(128, 384, format);
    made.device = "D";
    return made.file_name();
  };
  EXPECT_EQ(name(WeightFormat::kBfloat16), "E=128,N=384,device_name=D.json");
  EXPECT_EQ(name(WeightFormat::kFloat32), "E=128,N=384,device_name=D,dtype=float32.json");
  EXPECT_EQ(name(WeightFormat::kBlockFp8),
            "E=128,N=384,device_name=D,dtype=fp8_w8a8,block_shape=[128,128].json");
  EXPECT_EQ(name(WeightFormat::kMxFp8),
            "E=128,N=384,device_name=D,dtype=fp8_w8a8,block_shape=[1,32].json");
}

TEST(TileTable, TheNearestBatchWinsAndATieGoesToTheEarlierInTheFile) {
  const std::string json = to_json(table_of({16, 100, 8}));
  const TileTable table = to_tile_table(parse_config_entries(json, "file"), "file");
  const auto rows = [&](int64_t tokens) { return tiles_for(table, kShape, tokens).rows; };
  EXPECT_EQ((std::vector{rows(0), rows(11), rows(12), rows(58), rows(59), rows(9999)}),
            (std::vector<int64_t>{8, 8, 16, 16, 100, 100}));
}

testing::AssertionResult refuses(const std::string& text, std::string_view reason) {
  return throws_saying<InputError>({"file", reason}, [&] { parse_config_entries(text, "file"); });
}

// An object with the keys "0", "1" and so on.
std::string numbered(int64_t count, const std::string& value) {
  std::string text;
  for (int64_t i = 0; i < count; ++i) text += concat(i == 0 ? "{" : ",", '"', i, "\":", value);
  return text + "}";
}

TEST(TileTable, AFileHasBatchSizesAndNotTooManyKeys) {
  EXPECT_EQ(parse_config_entries(numbered(2, numbered(65, "1")), "file")[1].fields.size(), 65);
  EXPECT_TRUE(refuses(numbered(32769, "{}"), "more than 32768 keys"));
  EXPECT_TRUE(refuses(R"({"é":{}})", R"("\u00e9" is not a number of tokens)"));
}

TEST(TileTable, AFileSavedOnWindowsIsReadOrToldHowToSave) {
  const std::string saved = "\xef\xbb\xbf{\r\n\"7\": {}\r\n}\r\n";
  EXPECT_EQ(parse_config_entries(saved, "file").front().tokens, 7);
  EXPECT_TRUE(refuses({'\xff', '\xfe', '{', '\0', '}', '\0'}, "UTF-8"));
}

TEST(TileTable, AChangedFileIsRefusedOrGivesTilesThatCanRun) {
  const std::string whole = to_json(table_of({1, 64}));
  Dice dice(0);
  int64_t accepted = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    const std::string text = with_typo(whole, std::ssize(whole), dice);
    try {
      for (const auto& [tokens, t] : to_tile_table(parse_config_entries(text, "file"), "file")) {
        EXPECT_GT(std::min({t.rows, t.columns, t.depth, t.group, t.stages}), 0) << text;
      }
      ++accepted;
    } catch (const InputError& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with("file")) << error.what();
    }
  }
  EXPECT_GT(accepted, 0);
}

TEST(LookUp, TheFirstUsableFileWinsWholeAndADamagedOneIsNamed) {
  const std::array<TempFolder, 4> folders;
  const ConfigName name = ConfigName::of(3, 5, WeightFormat::kBfloat16);
  const auto file = [&](size_t i) { return folders.at(i).path() / name.file_name(); };
  write_file(file(1), "{\"1\": {");
  write_file(file(2), to_json(table_of({4})));
  write_file(file(3), to_json(table_of({1, 2})));
  std::string said;
  const FoundTiles found =
      find_tiles(name, {folders[0].path(), folders[1].path(), folders[2].path(), folders[3].path()},
                 [&](const std::string& line) { said += line; });
  EXPECT_TRUE(found.is_from(file(2)));
  EXPECT_EQ(found.table.size(), 1);
  EXPECT_NE(said.find(file(1).string() + " is not valid JSON"), std::string::npos) << said;
}

TEST(LookUp, AUsersFileComesBeforeABundledOne) {
  const TempFolder folder;
  const ConfigName name{128, 384, "AMD_EPYC", "", ""};
  const auto find = [&] {
    return find_tiles(name, {folder.path()}, [](const std::string& line) { FAIL() << line; });
  };
  EXPECT_EQ(find().source, "the bundled E=128,N=384,device_name=AMD_EPYC.json");
  write_file(folder.path() / name.file_name(), to_json(table_of({4})));
  EXPECT_TRUE(find().is_from(folder.path() / name.file_name()));
}

// Stands in for the experts' forward kernel, and sees what it is given.
std::shared_ptr<const Backend> backend_with(decltype(cpu::ExpertKernels::forward) forward) {
  cpu::Kernels kernels = cpu::runnable_kernels().front();
  kernels.experts.forward = forward;
  return std::make_shared<cpu::CpuBackend>(kernels, Precision::kBfloat16);
}

TEST(LookUp, AFilesTilesReachTheKernel) {
  static std::vector<ExpertTiles> seen;
  const auto spy = backend_with(
      [](const cpu::ExpertLayer& layer, const ExpertTiles& tiles, const float* residual, float* y) {
        seen.push_back(tiles);
        EXPECT_LE(layer.buckets.blocks.front().rows, tiles.rows);
        cpu::runnable_kernels().front().experts.forward(layer, tiles, residual, y);
      });
  const TinyModel tiny("qwen3_moe", backend_names().front(), Precision::kBfloat16);
  Model model(std::make_shared<Architecture>(tiny.model->architecture()), spy);
  for (ParameterId id = 0; id < model.shard().slices.size(); ++id)
    model.set(id, tiny.optimizer->master(id));
  const TempFolder folder;
  const ExpertTiles prefill{3, 64, 256, 4, 5};
  const ExpertTiles decode{16, 32, 128, 1, 1};
  write_file(folder.path() / ConfigName::of(6, 41, WeightFormat::kBfloat16).file_name(),
             to_json({{1, decode}, {32, prefill}}));
  setenv(kConfigFolderVariable, folder.path().c_str(), 1);
  int64_t lines = 0;
  model.find_tuned_tiles([&](const std::string&) { ++lines; });
  unsetenv(kConfigFolderVariable);

  sample_all(model, {{0, Dice(0).tokens(40, TinyModel::kVocab), {RandomKey(0)}, 2, {}, {}}}, {});
  EXPECT_EQ(seen, (std::vector{prefill, prefill, decode, decode}));
  EXPECT_EQ(lines, 1);
}

TEST(ExpertTrial, TilesThatChangeTheOutputAreAnError) {
  const auto faulty = backend_with(
      [](const cpu::ExpertLayer& layer, const ExpertTiles& tiles, const float* residual, float* y) {
        cpu::runnable_kernels().front().experts.forward(layer, tiles, residual, y);
        if (tiles.group == 4) y[7] = std::nextafter(y[7], INFINITY);
      });
  const ExpertWeights weights = random_experts(*faulty, kShape, WeightFormat::kBlockFp8, 0);
  const ExpertTrial trial(*faulty, kShape, weights, 3, {}, 0);
  EXPECT_NO_THROW(trial.seconds({.group = 2}));
  EXPECT_THROW(trial.seconds({.group = 4}), RunError);
}

TEST(TileSearch, FindsTheBestOfAMadeUpMachineAndStopsWhenTimeIsUp) {
  const ExpertTiles best{64, 512, 1024, 4, 3};
  const auto time = [&](const ExpertTiles& tiles) {
    double seconds = 1;
    for (const auto field : {&ExpertTiles::rows, &ExpertTiles::columns, &ExpertTiles::depth,
                             &ExpertTiles::group, &ExpertTiles::stages}) {
      seconds +=
          std::abs(std::log(static_cast<double>(tiles.*field) / static_cast<double>(best.*field)));
    }
    return seconds;
  };
  EXPECT_EQ(search_tiles(time, {}, {100, 2048, 2048}, [] { return true; }).best, best);
  int64_t checks = 0;
  EXPECT_EQ(search_tiles(time, {}, {100, 2048, 2048}, [&] { return ++checks <= 3; }).candidates, 2);
}

TEST(TileSearch, NoiseIsNotTakenForAGainButAGainIsSeenThroughIt) {
  const auto gains_in_200 = [](double speed) {
    int64_t gains = 0;
    for (int64_t seed = 0; seed < 200; ++seed) {
      Dice dice(seed);
      const auto time = [&](const ExpertTiles& tiles) {
        return dice.uniform(0.9, 1.1) / (tiles.group == 4 ? speed : 1);
      };
      gains +=
          compare_tiles(time, {}, {.group = 4}, seed % 2 == 0 ? kFewestPairs : 40).is_gain ? 1 : 0;
    }
    return gains;
  };
  EXPECT_LT(gains_in_200(1), 8);
  EXPECT_GT(gains_in_200(1.2), 190);
}

}  // namespace
}  // namespace samestep
