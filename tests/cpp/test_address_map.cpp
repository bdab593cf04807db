#include <doctest/doctest.h>

#include <map>
#include <random>

#include "base/address_map.hpp"

namespace gpuheap::testing {
namespace {

// A record holds its own address.
using Model = std::map<Address, Address>;

void require_same_records(const AddressMap<Address>& map, Model& model) {
  Model visited;
  map.for_each([&](Address record) { REQUIRE(visited.emplace(record, record).second); });
  REQUIRE(visited == model);
  REQUIRE(map.size() == model.size());
  for (auto& [address, record] : model) REQUIRE(map.find(address) == &record);
}

TEST_CASE("an address map agrees with std::map through insertions and erasures") {
  // Some 120 entries keep the first table near its fullest, where runs of probes wrap round its
  // end. Thousands make it double several times.
  for (const std::size_t addresses : {240, 10'000}) {
    for (const std::size_t stride : {std::size_t{256}, 2 * MiB, GiB + 512}) {
      CAPTURE(addresses);
      CAPTURE(stride);
      std::mt19937_64 random(addresses + stride);
      AddressMap<Address> map;
      Model model;
      for (int step = 1; step <= 20'000; ++step) {
        const Address address = 0x7f00'0000'0000 + (random() % addresses * stride);
        if (model.contains(address)) {
          REQUIRE(map.find(address) == &model[address]);
          map.erase(address);
          model.erase(address);
        } else {
          REQUIRE(map.find(address) == nullptr);
          map.insert(address, model[address] = address);
        }
        if (step % 2000 == 0) require_same_records(map, model);
      }
    }
  }
}

TEST_CASE("an address map finds nothing at zero or inside a block") {
  AddressMap<int> map;
  int record = 0;
  map.insert(4096, record);
  CHECK(map.find(0) == nullptr);
  CHECK(map.find(4097) == nullptr);
}

}  // namespace
}  // namespace gpuheap::testing
