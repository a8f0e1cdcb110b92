// How ranks meet, and the life of a communicator.
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>

#include "job.h"

namespace job {
namespace {

using namespace std::chrono_literals;

std::filesystem::path pathOf(const std::string &name) { return std::filesystem::path(textOption("meet", ".")) / name; }

}  // namespace

// The file appears whole.
void Rank::post(const std::string &name, const std::string &content) const {
  std::filesystem::path draft = pathOf("draft." + std::to_string(number));
  std::ofstream(draft) << content;
  std::filesystem::rename(draft, pathOf(name));
}

std::optional<std::string> Rank::look(const std::string &name) const {
  std::ifstream file(pathOf(name));
  if (!file) return std::nullopt;
  return std::string(std::istreambuf_iterator<char>(file), {});
}

// Whoever started the job limits its time.
std::string Rank::await(const std::string &name) const {
  while (!look(name)) std::this_thread::sleep_for(2ms);
  return *look(name);
}

void Rank::barrier(const std::string &name, int ranks) const {
  post(name + "." + std::to_string(number));
  for (int i = 0; i < ranks; i++) await(name + "." + std::to_string(i));
}

Communicator Communicator::init(const Rank &rank, const std::string &name, int ranks) {
  ncclUniqueId id;
  if (rank.number == 0) {
    MUST(ncclGetUniqueId(&id));
    rank.post(name, std::string(id.internal, sizeof id));
  }
  rank.await(name).copy(id.internal, sizeof id);
  ncclComm_t handle;
  MUST(ncclCommInitRank(&handle, ranks, id, rank.number));
  return Communicator(handle);
}

Communicator::Communicator(ncclComm_t handle) : handle(handle) {
  MUST(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  MUST(ncclCommUserRank(handle, &rank));
  MUST(ncclCommCount(handle, &ranks));
}

ncclResult_t Communicator::wait(const std::function<bool()> &giveUp) const {
  while (cudaStreamQuery(stream) == cudaErrorNotReady) {
    ncclResult_t state;
    MUST(ncclCommGetAsyncError(handle, &state));
    if (state != ncclSuccess) return state;
    if (giveUp && giveUp()) return ncclInProgress;
    std::this_thread::sleep_for(1ms);
  }
  return ncclSuccess;
}

void Communicator::destroy() {
  MUST(ncclCommDestroy(handle));
  MUST(cudaStreamDestroy(stream));
}

void Communicator::abort() {
  MUST(ncclCommAbort(handle));
  MUST(cudaStreamSynchronize(stream));
  MUST(cudaStreamDestroy(stream));
}

}  // namespace job
