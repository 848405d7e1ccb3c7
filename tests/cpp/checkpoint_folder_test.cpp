#include "checkpoint/checkpoint_folder.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/xxh64.h"
#include "temp_folder.h"
#include "throws_saying.h"

#ifdef __linux__
namespace {
std::function<void(const std::filesystem::path&)> on_sync;
}

// Takes the place of the C library's, for the engine too.
extern "C" int fsync(int descriptor) {
  if (on_sync)
    on_sync(std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor)));
  return static_cast<int>(::syscall(SYS_fsync, descriptor));
}
#endif

namespace samestep {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Names = std::set<std::string>;

// While it lives, writing past `bytes` of a file fails, as on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    ::getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &limit);
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;
  ~FileSizeLimit() {
    ::setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit before_{};
};

class CheckpointManager : public testing::Test {
 protected:
  void save(int64_t step, const json& accuracy = nullptr) {
    const fs::path staged = folder.stage(step);
    fs::create_directory(staged / "state");
    write_file(staged / "state/weights", std::string(100, 'w'));
    folder.seal(step, {{"total_steps", step}, {"metrics", {{"accuracy", accuracy}}}});
    folder.publish(step);
  }

  // -1 if there is none.
  int64_t newest_step() {
    const auto newest = folder.newest_whole([&](const auto& text) { notices.push_back(text); });
    return newest ? newest->step : -1;
  }

  Names listing() const {
    Names names;
    for (const auto& entry : fs::directory_iterator(root)) names.insert(entry.path().filename());
    names.erase(".lock");
    return names;
  }

  std::map<fs::path, std::string> contents() const {
    std::map<fs::path, std::string> files;
    for (const auto& entry : fs::recursive_directory_iterator(root)) {
      files[entry.path()] = entry.is_regular_file() ? read_file(entry.path()) : "";
    }
    return files;
  }

  TempFolder temp;
  fs::path root = temp / "results/run";
  CheckpointFolder folder{root};
  std::vector<std::string> notices;
};

TEST(Checksum, IsXxh64) {
  const TempFolder temp;
  const std::map<size_t, uint64_t> expected{
      {0, 0xef46db3751d8e999},  {1, 0xe934a84adb052768},      {7, 0xd734a6b26f3da63e},
      {15, 0x02c53ab1e360882f}, {31, 0x0f187c62b1e722b7},     {32, 0x91b0cb0931a8c629},
      {63, 0x575186c12dcebcfd}, {262144, 0x1c1833a8af08d660}, {600013, 0x352bac7579be241f}};
  for (const auto& [size, checksum] : expected) {
    std::string bytes(size, '\0');
    for (size_t i = 0; i < size; ++i) bytes[i] = static_cast<char>(i * 7 % 251);
    write_file(temp / "file", bytes);
    EXPECT_EQ(file_checksum(temp / "file"), checksum) << size;
  }
}

TEST_F(CheckpointManager, TheNewestComesBackWithItsInfo) {
  EXPECT_EQ(newest_step(), -1);
  save(9);
  save(10);
  fs::create_directory(root / "step_11.bak");
  write_file(root / "step_10/notes.txt", "added by the user");
  const Checkpoint newest =
      folder.newest_whole([](const auto& text) { ADD_FAILURE() << text; }).value_or(Checkpoint{});
  EXPECT_EQ(newest.path, root / "step_10");
  EXPECT_EQ(newest.info.at("total_steps"), 10);
  EXPECT_EQ(newest.info.at("format_version"), 2);
  EXPECT_EQ(newest.info.at("manifest").at("state/weights").at("bytes"), 100);
}

TEST_F(CheckpointManager, OneRunHoldsTheFolderAtATime) {
  EXPECT_TRUE(throws_saying<InputError>({"another run", root.string()},
                                        [&] { const CheckpointFolder second(root); }));
  folder = CheckpointFolder(temp / "elsewhere");
  EXPECT_NO_THROW(CheckpointFolder{root});
}

TEST_F(CheckpointManager, AnUnwritableFolderIsRefused) {
  write_file(temp / "file", "");
  EXPECT_TRUE(throws_saying<InputError>({"file/run", "checkpointing.checkpoint_dir"},
                                        [&] { const CheckpointFolder other(temp / "file/run"); }));
}

#ifdef __linux__
TEST_F(CheckpointManager, FaultCheckpointAllIsSyncedBeforeTheRenameAndThatBeforePruning) {
  save(1);
  std::map<Names, Names> synced_by_listing;
  on_sync = [&](const fs::path& path) {
    synced_by_listing[listing()].insert(path.lexically_relative(fs::canonical(root)));
  };
  save(2);
  folder.prune({std::nullopt, true, 1});
  on_sync = nullptr;
  const std::map<Names, Names> expected{
      {{"step_1", "tmp_step_2"},
       {"tmp_step_2", "tmp_step_2/state", "tmp_step_2/state/weights",
        "tmp_step_2/training_info.json"}},
      {{"step_1", "step_2"}, {"."}},
      {{"tmp_step_1", "step_2"}, {"."}}};
  EXPECT_EQ(synced_by_listing, expected);
  EXPECT_EQ(listing(), Names{"step_2"});
}
#endif

TEST_F(CheckpointManager, AFullDiskLeavesTheOldCheckpointAlone) {
  save(1);
  const auto before = contents();
  const std::map<rlim_t, std::string> first_to_fail{{50, "weights"}, {110, "training_info.json"}};
  for (const auto& [bytes, file] : first_to_fail) {
    EXPECT_TRUE(throws_saying<RunError>({file + ": File too large"}, [&, limit = bytes] {
      const FileSizeLimit full_disk(limit);
      save(2);
    }));
    EXPECT_EQ(newest_step(), 1);
    folder.discard(2);
    EXPECT_EQ(contents(), before);
  }
}

TEST_F(CheckpointManager, AnInterruptedSaveIsIgnoredAndThenCleared) {
  save(1);
  write_file(folder.stage(2) / "half", "x");
  EXPECT_THROW(folder.publish(2), RunError);
  folder.seal(2, json::object());
  EXPECT_EQ(newest_step(), 1);
  EXPECT_TRUE(fs::is_empty(folder.stage(2)));
  save(3);
  EXPECT_EQ(listing(), (Names{"step_1", "step_3"}));
}

TEST_F(CheckpointManager, DamageIsNamedAndThePreviousOneUsed) {
  for (int step = 1; step <= 7; ++step) save(step);
  write_file(root / "step_7/state/weights", std::string(99, 'w') + 'x');
  fs::resize_file(root / "step_6/state/weights", 40);
  fs::remove(root / "step_5/state/weights");
  fs::resize_file(root / "step_4/training_info.json", 20);
  fs::remove(root / "step_3/training_info.json");
  write_file(root / "step_2/training_info.json", R"({"format_version": 1})");
  const auto before = contents();

  EXPECT_EQ(newest_step(), 1);
  const std::vector<std::string> reasons{"step_7/state/weights does not match its checksum",
                                         "step_6/state/weights has 40 bytes instead of 100",
                                         "step_5/state/weights: No such file",
                                         "step_4/training_info.json is not valid JSON",
                                         "step_3/training_info.json: No such file",
                                         "step_2 is damaged: the manifest is missing"};
  ASSERT_EQ(notices.size(), reasons.size());
  for (size_t i = 0; i < reasons.size(); ++i) {
    EXPECT_NE(notices[i].find(reasons[i]), std::string::npos) << notices[i];
  }
  EXPECT_EQ(contents(), before);
}

TEST_F(CheckpointManager, ARunNeverStartsAfreshOverDamage) {
  save(1);
  fs::remove(root / "step_1/state/weights");
  EXPECT_TRUE(throws_saying<InputError>({"every checkpoint", "step_1"}, [&] { newest_step(); }));
}

TEST_F(CheckpointManager, OtherFormatsAreRefusedRatherThanSkipped) {
  save(1);
  save(2);
  write_file(root / "step_2/training_info.json", R"({"format_version": 3})");
  EXPECT_TRUE(throws_saying<InputError>({"step_2", "Upgrade"}, [&] { newest_step(); }));
  write_file(root / "step_2/training_info.json", R"({"total_steps": 2, "current_epoch": 0})");
  EXPECT_TRUE(throws_saying<InputError>({"step_2", "another tool's"}, [&] { newest_step(); }));
}

TEST_F(CheckpointManager, PublishingSetsAsideWhatResumePassedOver) {
  for (int step = 1; step <= 3; ++step) save(step);
  save(2);
  save(2);
  EXPECT_EQ(listing(),
            (Names{"step_1", "step_2", "damaged_step_2", "damaged_step_2.2", "damaged_step_3"}));
  EXPECT_EQ(newest_step(), 2);
}

TEST_F(CheckpointManager, PruningKeepsTheLatestAndTheBest) {
  int64_t step = 0;
  for (const double accuracy : {0.9, 0.5, 0.5, double{NAN}, 0.2, 0.1}) save(++step, accuracy);
  folder.prune({"accuracy", true, std::nullopt});
  EXPECT_EQ(listing().size(), 6);
  folder.prune({"accuracy", true, 5});
  EXPECT_EQ(listing(), (Names{"step_1", "step_2", "step_3", "step_5", "step_6"}));
  folder.prune({"accuracy", true, 2});
  EXPECT_EQ(listing(), (Names{"step_1", "step_3", "step_6"}));
  folder.prune({"accuracy", false, 2});
  EXPECT_EQ(listing(), (Names{"step_3", "step_6"}));
  folder.prune({"accuracy", true, 0});
  EXPECT_EQ(listing(), Names{"step_6"});
}

TEST_F(CheckpointManager, WithoutAMetricTheNewestStay) {
  for (int step = 8; step <= 11; ++step) save(step, -step);
  folder.prune({"absent", false, 3});
  EXPECT_EQ(listing(), (Names{"step_9", "step_10", "step_11"}));
  folder.prune({std::nullopt, true, 2});
  EXPECT_EQ(listing(), (Names{"step_10", "step_11"}));
}

TEST_F(CheckpointManager, PruningSparesWhatIsNotOurs) {
  for (int step = 1; step <= 4; ++step) save(step);
  write_file(root / "step_1/training_info.json", R"({"total_steps": 1})");
  fs::remove(root / "step_2/training_info.json");
  folder.prune({std::nullopt, true, 1});
  EXPECT_EQ(listing(), (Names{"step_1", "step_2", "step_4"}));
}

}  // namespace
}  // namespace samestep
