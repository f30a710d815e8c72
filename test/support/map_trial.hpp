// Holds a back end's maps to the oracle, call by call.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kit/mapped.hpp"
#include "support/map_oracle.hpp"

namespace rowgrad::test {

struct MapCall {
  kit::HostBatch batch;  // without a gradient
  bool trains = true;
  int64_t held = 0;
  bool renews = false;
};

// Each call that trains is followed by a step of Adagrad. Its sums then tell how often each row has
// been looked up since it came, and so whether a gradient or a write-back has gone astray.
class MapTrial {
 public:
  // The features must pool by sum.
  MapTrial(const Context& context, std::vector<Table> tables, std::vector<Feature> features,
           BadIds bad_ids = BadIds::fail);

  // Returns the first difference from the oracle, or else nothing.
  std::string call(const MapCall& call);

  const kit::MappedInstance& instance() const { return instance_; }
  // What the last call threw, if anything.
  std::optional<ErrorKind> error() const { return error_; }

 private:
  kit::Record expect(const MapCall& call);
  kit::Record attempt(const MapCall& call);
  std::string compare_maps(const kit::HostBatch& batch);
  std::string compare_sums() const;

  kit::Problem problem_;
  kit::MappedInstance instance_;
  std::vector<MapOracle> oracles_;
  std::vector<kit::Integers> keys_;  // of each table, by slot
  std::optional<ErrorKind> error_;
};

}  // namespace rowgrad::test
