#include "prefix_cache.h"

#include <algorithm>
#include <string_view>

namespace mbuild {

size_t PrefixCache::KeyHash::operator()(const Key& key) const {
  return std::hash<std::string_view>{}({reinterpret_cast<const char*>(&key), sizeof key});
}

PrefixCache::PrefixCache(int32_t pages, int groups) : groups_(groups), entries_(pages) {}

Prefix PrefixCache::extend(Prefix parent, const int32_t* tokens) {
  Key key{parent, {}};
  std::copy_n(tokens, kPageTokens, key.tokens.begin());
  const auto [found, added] = prefixes_.try_emplace(key);
  if (added) {
    if (unused_nodes_.empty()) {
      unused_nodes_.push_back(static_cast<Prefix>(nodes_.size()));
      nodes_.emplace_back();
      pages_.insert(pages_.end(), groups_, kNoPage);
    }
    found->second = unused_nodes_.back();
    unused_nodes_.pop_back();
    nodes_[found->second] = {key, 0};
    if (parent != kEmptyPrefix) ++nodes_[parent].references;
  }
  ++nodes_[found->second].references;
  return found->second;
}

void PrefixCache::release(Prefix prefix) {
  while (prefix != kEmptyPrefix && --nodes_[prefix].references == 0) {
    prefixes_.erase(nodes_[prefix].key);
    unused_nodes_.push_back(prefix);
    prefix = nodes_[prefix].key.parent;
  }
}

void PrefixCache::insert(Prefix prefix, int group, Page page) {
  if (find(prefix, group) != kNoPage) return;
  pages_[slot(prefix, group)] = page;
  entries_[page] = {prefix, group};
  ++nodes_[prefix].references;
}

void PrefixCache::evict(Page page) {
  if (!holds(page)) return;
  const Entry entry = entries_[page];
  entries_[page] = {};
  pages_[slot(entry.prefix, entry.group)] = kNoPage;
  release(entry.prefix);
}

}  // namespace mbuild
