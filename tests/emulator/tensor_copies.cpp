// The tensor copy engine, on the maps that tensor_maps.py encodes.
#include <algorithm>
#include <map>
#include <vector>

#include "common/bits.cuh"
#include "common/tensor_map.cuh"
#include "ptx/convert.cuh"

namespace machine {
namespace {

struct Map {
  char* data;
  long long strides[4];
  int sizes[5];
  int before[3];
  int after[3];
  int steps[3];
  int walks;
  int item_bytes;
  int rounds;
  int row_bytes;
  int rows;
};

// Calls `move` for each 16 bytes of a copy, with the bytes that lie in the array.
template <class Move>
void for_chunks(const Map& map, int rank, Pixel at, PixelShift shift, unsigned start, Move move) {
  if (rank != map.walks || start % (8 * map.row_bytes)) {
    fail("a copy that does not suit its map");
  }
  const int inner_axes = rank ? rank : 3;
  int place[4] = {at.x, at.y, at.z};
  int shifts[4] = {shift.x, shift.y, shift.z};
  place[inner_axes] = at.sample;
  shifts[inner_axes] = 0;
  for (int axis = 0; axis < rank; ++axis) {
    if (place[axis] < map.before[axis] || place[axis] >= map.sizes[axis + 1] + map.after[axis]) {
      fail("a copy that starts beyond its map's corners");
    }
  }
  for (int row = 0; row < map.rows; ++row) {
    bool inside = true;
    long long offset = 0;
    for (int axis = 0; axis <= inner_axes; ++axis) {
      const int index = place[axis] + shifts[axis];
      inside &= index >= 0 && index < map.sizes[axis + 1];
      offset += index * map.strides[axis];
    }
    for (int byte = 0; byte < map.row_bytes; byte += 16) {
      const long long in_row = 1ll * at.channel * map.item_bytes + byte;
      const long long left = 1ll * map.sizes[0] * map.item_bytes - in_row;
      const int bytes = inside ? std::clamp(left, 0ll, 16ll) : 0;
      move(swizzled(row * map.row_bytes + byte, map.row_bytes), map.data + offset + in_row, bytes);
    }
    int axis = 0;
    for (; axis < rank; ++axis) {
      place[axis] += map.steps[axis];
      if (place[axis] < map.sizes[axis + 1] + map.after[axis]) {
        break;
      }
      place[axis] = map.before[axis];
    }
    place[inner_axes] += axis == rank;
  }
}

struct Store {
  Map map;
  int rank;
  Pixel at;
  unsigned source;
  int commits = 0;  // Since it was started.
};

std::map<std::pair<int, int>, std::vector<Store>> stores;  // By block and thread.

Map decoded(const TensorMap& words) {
  Map map;
  memcpy(&map, static_cast<const void*>(&words), sizeof(map));
  return map;
}

}  // namespace

void load_rows(unsigned target, const TensorMap& words, int rank, Pixel at, PixelShift shift,
               unsigned barrier) {
  const Map map = decoded(words);
  std::vector<unsigned> image(map.rows * map.row_bytes / 4);
  for_chunks(map, rank, at, shift, target, [&](int offset, const char* memory, int bytes) {
    if (bytes > 0) {
      check_global(memory, bytes, 16);
      memcpy(&image[offset / 4], memory, bytes);
    }
  });
  for (unsigned& word : image) {
    word = map.rounds ? ptx::float_to_tf32(bit_cast<float>(word)) : word;
  }
  start_copy(target, image.data(), 4 * image.size(), barrier);
}

void store_rows(const TensorMap& words, int rank, Pixel at, unsigned source) {
  stores[{block_index(), thread_index()}].push_back({decoded(words), rank, at, source});
}

void commit_stores() {
  for (Store& store : stores[{block_index(), thread_index()}]) {
    ++store.commits;
  }
}

void finish_stores(int groups_left) {
  auto& own = stores[{block_index(), thread_index()}];
  for (; !own.empty() && own.front().commits > groups_left; own.erase(own.begin())) {
    const auto& [map, rank, at, source, commits] = own.front();
    const char* image = checked_shared(source, map.rows * map.row_bytes, 128);
    for_chunks(map, rank, at, {}, source, [&](int offset, char* memory, int bytes) {
      if (bytes > 0) {
        check_global(memory, bytes, 16, kStore);
        memcpy(memory, image + offset, bytes);
      }
    });
  }
}

void forget_stores() {
  stores.clear();
}

}  // namespace machine
