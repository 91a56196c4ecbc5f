// What grad/rows.cu keeps in shared memory: for each run of each thread its sums, and as many of
// the weights as fit. After them comes the Way of each row, if there is a surplus.
#pragma once

#include "grad/row_runs.cuh"
#include "norm/block_moments.cuh"

template <class Config>
class RowMemory {
 public:
  using Sums = RunSums<Config>;
  using Weight = WeightRun<Config>;

  static DEVICE void start(const Args<Config>& args, Columns<Config> own) {
#pragma unroll
    for (int r = 0; r < Config::kRuns; ++r) {
      keep(r, {}, {});
      if (r < Config::kRememberedRuns) {
        Weight loaded;
        loaded.load(args.weight, own.site(0, r));
        weight(r) = loaded;
      }
    }
  }

  static DEVICE Sums sums(int r, int thread = ptx::thread_index()) {
    return Config::kStoresSums ? at<Sums>(kSumsAt, r, thread) : Sums{};
  }

  static DEVICE Sums products(int r, int thread = ptx::thread_index()) {
    return Config::kStoresProducts ? at<Sums>(kProductsAt, r, thread) : Sums{};
  }

  static DEVICE void keep(int r, const Sums& sums, const Sums& products) {
    if constexpr (Config::kStoresSums) {
      at<Sums>(kSumsAt, r) = sums;
    }
    if constexpr (Config::kStoresProducts) {
      at<Sums>(kProductsAt, r) = products;
    }
  }

  static DEVICE Weight& weight(int r) {
    return at<Weight>(kWeightsAt, r);
  }

  static DEVICE Way<Config>& way(int row) {
    return (&shared_at<Way<Config>>(kWaysAt))[row];
  }

  // Adds up the sums of the block's teams, which share the runs out among them.
  static DEVICE void finish(const Args<Config>& args, Index part, Columns<Config> own) {
    constexpr int kTeams = Config::kThreads / Config::kRowThreads;
    ptx::sync_block();
    for (int r = ptx::thread_index() / Config::kRowThreads; r < Config::kRuns; r += kTeams) {
      Sums all_sums = {};
      Sums all_products = {};
      for (int team = 0; team < kTeams; ++team) {
        const int thread = team * Config::kRowThreads + ptx::thread_index() % Config::kRowThreads;
        add(all_sums, sums(r, thread));
        add(all_products, products(r, thread));
      }
      store_sums(args, own.site(part, r), all_sums, all_products);
    }
  }

 private:
  static constexpr int kSumsBytes = Config::kRuns * Config::kThreads * sizeof(Sums);
  static constexpr int kSumsAt = kMergeBytes<Totals>;
  static constexpr int kProductsAt = kSumsAt + Config::kStoresSums * kSumsBytes;
  static constexpr int kWeightsAt = kProductsAt + Config::kStoresProducts * kSumsBytes;
  static constexpr int kWaysAt =
      kWeightsAt + Config::kRememberedRuns * Config::kThreads * sizeof(Weight);

  template <class T>
  static DEVICE T& at(int offset, int r, int thread = ptx::thread_index()) {
    return (&shared_at<T>(offset))[r * Config::kThreads + thread];
  }

  static DEVICE void add(Sums& total, const Sums terms) {
#pragma unroll
    for (int i = 0; i < Config::kRun; ++i) {
      total.column[i] += terms.column[i];
    }
  }
};
