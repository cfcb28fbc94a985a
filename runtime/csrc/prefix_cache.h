// The prefix cache, which lets requests that start with the same tokens share KV cache pages.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "kernels.h"
#include "page_pool.h"

namespace mbuild {

// The id of a prefix: the tokens at the start of a sequence, in whole pages.
using Prefix = int32_t;
constexpr Prefix kEmptyPrefix = -1;

// Remembers which page holds the last kPageTokens of a prefix, in each KV cache group.
//
// Prefixes form a tree and are compared by their tokens, so no hash collision can hand one request
// another's cache. A prefix lives while a sequence, a longer prefix or a page refers to it: it can
// outlive its own pages, which lets a sliding-window group hit at the end of a long prefix.
class PrefixCache {
 public:
  PrefixCache(int32_t pages, int groups);

  // Returns the prefix that is `parent` followed by kPageTokens `tokens`. The caller must release
  // it.
  Prefix extend(Prefix parent, const int32_t* tokens);
  void release(Prefix prefix);

  Page find(Prefix prefix, int group) const { return pages_[slot(prefix, group)]; }
  bool holds(Page page) const { return entries_[page].prefix != kEmptyPrefix; }

  // Adds a page to the cache, unless another page already holds the same content.
  void insert(Prefix prefix, int group, Page page);

  // Forgets a page that is about to be overwritten.
  void evict(Page page);

 private:
  struct Key {
    Prefix parent;
    std::array<int32_t, kPageTokens> tokens;
    bool operator==(const Key&) const = default;
  };
  struct KeyHash {
    size_t operator()(const Key& key) const;
  };
  struct Node {
    Key key;
    int32_t references;
  };
  struct Entry {
    Prefix prefix = kEmptyPrefix;
    int group = 0;
  };

  size_t slot(Prefix prefix, int group) const { return size_t(prefix) * groups_ + group; }

  int groups_;
  std::unordered_map<Key, Prefix, KeyHash> prefixes_;
  std::vector<Node> nodes_;
  std::vector<Prefix> unused_nodes_;
  std::vector<Page> pages_;     // [prefix][group]
  std::vector<Entry> entries_;  // [page]
};

}  // namespace mbuild
